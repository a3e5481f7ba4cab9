// Join an imported conversation with the saved one that has its id.

import { titleFor } from "./conversation.js";

const VIEW = ["current", "chosen_versions"]; // which branch is on show is each browser's own affair

// What a reply writes bit by bit, in an order in which a later state only adds.
const texts = ({ content, reasoning, tool_calls }) => [
  content,
  reasoning ?? "",
  ...(tool_calls ?? []).flatMap((call) => [call.name, call.arguments]),
];
const sameItems = (a, b) => a.length === b.length && a.every((item, index) => item === b[index]);
const frame = ({ parent, role, tool_call_id, images, text_files }) => [
  parent,
  role,
  tool_call_id ?? "",
  ...(images ?? []),
  ...(text_files ?? []).flatMap(({ name, text }) => [name, text]),
];

// Whether `later` has all that `earlier` has. An export or a closed tab can catch a reply half written.
function includes(later, earlier) {
  if (!sameItems(frame(later), frame(earlier))) return false;
  const [whole, part] = [texts(later), texts(earlier)];
  if (earlier.role !== "assistant" || earlier.finish) return sameItems(whole, part);
  return part.every((text, index) => whole[index]?.startsWith(text));
}

// A title that the page made is older than any that a person gave. The first release noted no time of those.
function titleTime({ title, renamed, messages }) {
  const isAutomatic = messages.some((message) => !message.parent && titleFor(message) === title);
  return renamed ?? (isAutomatic ? -1 : 0);
}

// The `fields` and `messages` that `incoming` adds to `stored`, or null if the two contradict each other.
export function additions(stored, incoming) {
  const held = new Map(stored.messages.map((message) => [message.id, message]));
  const messages = [];
  for (const message of incoming.messages) {
    const own = held.get(message.id);
    if (own && includes(own, message) && (own.finish || !message.finish)) continue;
    if (own && !includes(message, own)) return null;
    messages.push({ ...own, ...message });
  }

  const isNew = ([name, value]) => value != null && stored[name] == null && !VIEW.includes(name);
  const fields = Object.fromEntries(Object.entries(incoming).filter(isNew));
  if (stored.system != null && incoming.system != null && stored.system !== incoming.system) return null;
  if (incoming.title !== stored.title) {
    const lead = titleTime(incoming) - titleTime(stored);
    if (lead === 0) return null;
    if (lead > 0) Object.assign(fields, { title: incoming.title, renamed: incoming.renamed });
  }
  if (messages.length) fields.updated = Math.max(stored.updated, incoming.updated);
  return { fields, messages };
}

// Find the chats that hold every word of a query, and the best place in each.

import { branch } from "./conversation.js";
import { fold, unfold, wordsOf } from "./fold.js";
import { library, texts } from "./library.js";

// A chat is read and folded once for a search, however many keys it takes, and again only if it changes.
const passages = new Map(); // chat's id → a promise of its passages

// A message's texts, by the name of their part. A text file's is its number.
function partsOf({ content, reasoning, tool_calls, text_files }) {
  return [
    ["content", content],
    ["reasoning", reasoning],
    ["calls", tool_calls?.map((call) => `${call.name} ${call.arguments}`).join("\n")],
    ...(text_files ?? []).map(({ name, text }, index) => [index, `${name}\n${text}`]),
  ].filter(([, text]) => text);
}

// Those of the branch on show come first, so that a hit changes the version only if it must.
async function readPassages(head) {
  const messages = await texts(head.id);
  return [...new Set([...branch({ ...head, messages }), ...messages])].flatMap((message) =>
    partsOf(message).map(([part, text]) => ({ message: message.id, part, text, folded: fold(text) })),
  );
}

function excerptOf({ text, folded }, word) {
  const [index] = unfold(text, [folded.indexOf(word)]);
  const start = Math.max(0, index - 12);
  return (start ? "…" : "") + text.slice(start, start + 80).replace(/^\p{Cs}|\p{Cs}$/gu, "");
}

async function match(head, words) {
  const title = fold(head.title);
  const missing = new Set(words.filter((word) => !title.includes(word)));
  if (!missing.size) return {};
  if (!passages.has(head.id)) passages.set(head.id, readPassages(head));
  const wanted = [...missing];
  let best = { found: [] };
  for (const passage of await passages.get(head.id)) {
    const found = wanted.filter((word) => passage.folded.includes(word));
    for (const word of found) missing.delete(word);
    if (found.length > best.found.length) best = { passage, found };
  }
  if (missing.size) return null;
  const { message, part } = best.passage;
  return { excerpt: excerptOf(best.passage, best.found[0]), hit: { message, part, find: words.join(" ") } };
}

// For each chat: null if it does not match, else an `excerpt` and a `hit`, unless its title says it all.
export function searchChats(heads, query) {
  const words = wordsOf(query);
  if (!words.length) passages.clear(); // they can take as much memory as all chats' texts, twice
  return Promise.all(heads.map((head) => match(head, words)));
}

library.addEventListener("outdated", ({ detail: id }) => (id ? passages.delete(id) : passages.clear()));

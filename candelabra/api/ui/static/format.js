// The export format, which docs/chat-page.md describes. Every later release must read versions 1 and 2.

import { textPieces } from "./decode.js";
import { parseInPieces } from "./json.js";
import * as v from "./vendor/valibot.js";

const FORMAT = "candelabra-chats";
const VERSIONS = [1, 2];
const MESSAGE_DEPTH = 4; // in the file, its conversations, one of them, and that one's messages

const Id = v.pipe(v.string(), v.nonEmpty("it is empty"));
const Time = v.pipe(v.number(), v.minValue(0), v.maxValue(8.64e15));
const Image = v.pipe(
  v.string(),
  v.regex(/^data:image\/(png|jpeg|webp|gif);base64,/, "it is not an embedded image"),
);
const STATS = `prompt_tokens cached_tokens tokens accepted_drafts rejected_drafts
  first_token_seconds reasoning_seconds decode_seconds`.split(/\s+/);

// Loose objects keep the fields that they do not name.
const Message = v.looseObject({
  id: Id,
  parent: v.nullish(Id),
  role: v.picklist(["user", "assistant", "tool"]),
  created: Time,
  content: v.string(),
  images: v.nullish(v.array(Image)),
  text_files: v.nullish(v.array(v.looseObject({ name: v.string(), text: v.string() }))),
  reasoning: v.nullish(v.string()),
  tool_calls: v.nullish(v.array(v.looseObject({ id: v.string(), name: v.string(), arguments: v.string() }))),
  tool_call_id: v.nullish(v.string()),
  model: v.nullish(v.string()),
  finish: v.nullish(v.string()),
  error: v.nullish(v.string()),
  stats: v.nullish(v.looseObject(Object.fromEntries(STATS.map((name) => [name, v.nullish(v.number())])))),
});
const Export = v.looseObject({
  conversations: v.array(
    v.looseObject({
      id: Id,
      title: v.string(),
      renamed: v.nullish(Time),
      system: v.nullish(v.string()),
      updated: Time,
      current: v.nullish(Id),
      chosen_versions: v.nullish(v.array(Id)),
      messages: v.array(Message),
    }),
  ),
});

// A release that reads only version 1 would open a chat without its text files, and say nothing. It refuses
// version 2, which is therefore written only where it is needed.
const versionFor = (conversations) =>
  conversations.some(({ messages }) => messages.some((message) => message.text_files?.length)) ? 2 : 1;

// A part for each message, because one string could not hold a large collection of images.
export function writeExport(conversations) {
  const parts = [`{"format": "${FORMAT}", "version": ${versionFor(conversations)}, "conversations": [`];
  const separator = (index) => (index ? ",\n" : "\n");
  conversations.forEach(({ messages, ...head }, index) => {
    const fields = JSON.stringify(head).slice(1, -1);
    parts.push(`${separator(index)}{${fields}, "messages": [`);
    messages.forEach((message, place) => parts.push(separator(place), JSON.stringify(message, null, 1)));
    parts.push("\n]}");
  });
  return new Blob([...parts, "\n]}\n"], { type: "application/json" });
}

// Whether the file begins as an export does, whatever its name.
export async function isExport(file) {
  const { value = "" } = await textPieces(file, 1024)
    .next()
    .catch(() => ({}));
  return RegExp(`^\\s*\\{[^[]*"format"\\s*:\\s*"${FORMAT}"`).test(value);
}

// The conversations in a file. Throws what is wrong with it, unless all of it is right.
export async function readExport(file) {
  const data = await parse(file);
  if (data?.format !== FORMAT) throw new Error("it is not an export of Candelabra's chat page");
  if (!VERSIONS.includes(data.version)) {
    const newer = data.version > VERSIONS.at(-1) ? "; a later release of Candelabra wrote it" : "";
    const known = VERSIONS.join(" and ");
    throw new Error(`its version is ${JSON.stringify(data.version)}, and this page reads ${known}${newer}`);
  }
  const [issue] = v.safeParse(Export, data, { abortEarly: true }).issues ?? [];
  if (issue) {
    const fault = issue.input === undefined ? "it is missing" : issue.message.slice(0, 200);
    throw new Error(`at ${v.getDotPath(issue)}: ${fault}`);
  }
  data.conversations.forEach(checkTree);
  return data.conversations;
}

async function parse(file) {
  try {
    return await parseInPieces(textPieces(file), MESSAGE_DEPTH);
  } catch (error) {
    if (error instanceof SyntaxError) throw new Error(`it is not JSON (${error.message})`);
    throw error instanceof TypeError ? new Error("it is not UTF-8 text") : error;
  }
}

function checkTree({ messages }, index) {
  const followers = Map.groupBy(messages, (message) => (message.parent ??= null));
  const reached = new Set([null]);
  for (const id of reached) for (const message of followers.get(id) ?? []) reached.add(message.id);
  const seen = new Set();
  for (const [place, { id, parent }] of messages.entries()) {
    const where = `at conversations.${index}.messages.${place}`;
    if (seen.has(id)) throw new Error(`${where}: its id is used twice`);
    if (!reached.has(parent)) throw new Error(`${where}: its parents do not lead to a first message`);
    seen.add(id);
  }
}

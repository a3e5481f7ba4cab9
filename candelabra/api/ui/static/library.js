// All conversations: the database's, overlaid with the changes that it has not taken yet.
// So when storage is full or broken, everything can still be read, continued and exported.

import * as database from "./database.js";

const opened = new Map(); // id → the one object that this tab changes
const unsaved = new Map(); // id → { fields, messages }
const ours = new WeakSet(); // messages that this tab writes, so that the database cannot know better
const onceStored = new WeakSet(); // conversations that were in the database, so that absence means deletion
const deleted = new WeakSet();
const tabs = new BroadcastChannel("candelabra");
let writing = Promise.resolve();

// Events: "change" for any, and "elsewhere" for one that was not made on an opened conversation. Two have a
// conversation's id as their detail: "deleted", when another tab has deleted an opened one, and "outdated",
// when copies of one no longer hold (null stands for all).
export const library = Object.assign(new EventTarget(), { failure: null, unreadable: false });
const announce = (type, detail) => library.dispatchEvent(new CustomEvent(type, { detail }));

function changedElsewhere(id) {
  announce("outdated", id);
  announce("change");
  announce("elsewhere");
}

function forget(id) {
  if (opened.has(id)) deleted.add(opened.get(id));
  opened.delete(id);
  unsaved.delete(id);
}

function deletedElsewhere(conversation) {
  if (deleted.has(conversation)) return;
  forget(conversation.id);
  announce("deleted", conversation.id);
  changedElsewhere(conversation.id);
}

// Changes the conversation's `fields`, and keeps `messages`, new or changed.
export function save(conversation, fields = {}, messages = []) {
  if (deleted.has(conversation)) return writing;
  Object.assign(conversation, fields);
  for (const message of messages.filter((message) => !ours.has(message))) {
    ours.add(message);
    conversation.messages.push(message);
  }
  const earlier = unsaved.get(conversation.id) ?? { fields: {}, messages: [] };
  opened.set(conversation.id, conversation);
  unsaved.set(conversation.id, {
    fields: { ...earlier.fields, ...fields },
    messages: [...new Set([...earlier.messages, ...messages])],
  });
  announce("outdated", conversation.id);
  return flush();
}

export const flush = () => (writing = writing.then(writeUnsaved));

async function writeUnsaved() {
  let failure = null;
  for (const [id, change] of [...unsaved]) {
    const conversation = opened.get(id);
    if (!conversation) continue; // deleted while an earlier one was written
    try {
      if (await database.write(conversation, change.fields, change.messages, onceStored.has(conversation))) {
        onceStored.add(conversation);
      } else {
        deletedElsewhere(conversation);
      }
      if (unsaved.get(id) === change) unsaved.delete(id);
      tabs.postMessage(id);
    } catch (error) {
      failure = error;
    }
  }
  library.failure = failure;
  announce("change");
}

export async function list() {
  const stored = await database.heads().catch(() => null);
  const heads = new Map(stored?.map((head) => [head.id, head]));
  library.unreadable = !stored;
  for (const [id, { fields }] of unsaved) heads.set(id, { ...(heads.get(id) ?? opened.get(id)), ...fields });
  return [...heads.values()].sort((a, b) => b.updated - a.updated);
}

async function read(id) {
  const live = opened.get(id);
  const pending = unsaved.get(id);
  const wasStored = onceStored.has(live);
  const stored = await database.read(id).catch((error) => live ?? Promise.reject(error));
  if (!stored && wasStored) deletedElsewhere(live);
  if (!stored) return opened.get(id) ?? null;
  if (stored === live) return live;
  onceStored.add(live ?? stored);
  if (!live) return stored;
  const byId = new Map(live.messages.map((message) => [message.id, message]));
  for (const message of stored.messages) {
    const held = byId.get(message.id);
    if (!held) live.messages.push(message);
    else if (!ours.has(held)) Object.assign(held, message);
  }
  // Each tab stays on its own branch.
  const { current, chosen_versions } = live;
  const own = { messages: live.messages, ...("current" in live && { current, chosen_versions }) };
  return Object.assign(live, stored, pending?.fields, unsaved.get(id)?.fields, own);
}

// Null if there is none.
export async function open(id) {
  const conversation = await read(id);
  if (conversation && !opened.has(id)) opened.set(id, conversation);
  return conversation && opened.get(id);
}

// What can be read of these conversations.
export async function readAll(heads) {
  return (await Promise.all(heads.map(({ id }) => read(id).catch(() => null)))).filter(Boolean);
}

// The conversation's messages, whose images may be missing.
export const texts = async (id) =>
  unsaved.has(id) ? opened.get(id).messages : database.readTexts(id).catch(() => []);

export async function remove(id) {
  await writing;
  await database.remove(id).catch((error) => unsaved.has(id) || Promise.reject(error));
  forget(id);
  tabs.postMessage(id);
  await flush(); // there may be room now
  changedElsewhere(id);
}

export async function add(conversations) {
  await flush();
  try {
    return await database.merge(conversations);
  } finally {
    tabs.postMessage(null);
    changedElsewhere(null);
  }
}

tabs.addEventListener("message", async ({ data: id }) => {
  changedElsewhere(id);
  // A reply may be running in a chat that is not on show, and that nothing else would read.
  const expected = [...opened.values()].filter((conversation) => onceStored.has(conversation));
  const ids = (await database.heads().catch(() => expected)).map(({ id }) => id);
  expected.filter(({ id }) => !ids.includes(id)).forEach(deletedElsewhere);
});
addEventListener("beforeunload", (event) => library.failure && event.preventDefault());

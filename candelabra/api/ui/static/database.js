// Conversations in IndexedDB. Each message is a record of its own, which only the tab that made it writes,
// so two tabs cannot overwrite each other. Images lie apart, so that a search does not read them.

import { newId } from "./conversation.js";
import { additions } from "./merge.js";
import { openDB } from "./vendor/idb.js";

const STORES = ["conversations", "messages", "images"];
const within = (id) => IDBKeyRange.bound([id], [id, []]); // the keys [conversation, any message]

let connection = null;

function connect() {
  return openDB("candelabra", 1, {
    upgrade: (database) => STORES.forEach((name) => database.createObjectStore(name)),
    blocking(_, __, { target }) {
      target.close(); // a later release waits to upgrade it
      connection = null;
    },
    terminated: () => (connection = null),
  });
}

// Runs `work` on the stores. If anything fails, nothing has changed.
async function transact(mode, work) {
  let transaction;
  try {
    transaction = (await (connection ??= connect())).transaction(STORES, mode);
  } catch (error) {
    connection = null;
    throw error;
  }
  const stores = Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)]));
  try {
    return (await Promise.all([work(stores), transaction.done]))[0];
  } catch (error) {
    try {
      transaction.abort();
    } catch {} // it has ended already
    throw transaction.error ?? error;
  }
}

async function get(stores, id) {
  const head = await stores.conversations.get(id);
  if (!head) return null;
  const messages = await stores.messages.getAll(within(id));
  const pictured = await stores.images.getAll(within(id));
  const images = new Map(pictured.map((record) => [record.id, { images: record.images }]));
  messages.sort((a, b) => a.created - b.created);
  return { ...head, messages: messages.map((message) => ({ ...message, ...images.get(message.id) })) };
}

async function put(stores, { messages, ...head }) {
  await stores.conversations.put(head, head.id);
  for (const { images, ...message } of messages) {
    await stores.messages.put(message, [head.id, message.id]);
    if (images?.length) await stores.images.put({ id: message.id, images }, [head.id, message.id]);
  }
}

export const heads = () => transact("readonly", (stores) => stores.conversations.getAll());
export const read = (id) => transact("readonly", (stores) => get(stores, id));
export const readTexts = (id) => transact("readonly", (stores) => stores.messages.getAll(within(id)));

// Writes the given fields and messages, and whatever else is missing. Gives false, and writes nothing,
// if the conversation `wasStored` and is gone: another tab has deleted it.
export const write = (conversation, fields, changed, wasStored) =>
  transact("readwrite", async (stores) => {
    const head = await stores.conversations.get(conversation.id);
    if (!head && wasStored) return false;
    const stored = new Set((await stores.messages.getAllKeys(within(conversation.id))).map(([, id]) => id));
    const messages = conversation.messages.filter((one) => changed.includes(one) || !stored.has(one.id));
    await put(stores, { ...(head ?? conversation), ...fields, messages });
    return true;
  });

export const remove = (id) =>
  transact("readwrite", async (stores) => {
    await stores.conversations.delete(id);
    await stores.messages.delete(within(id));
    await stores.images.delete(within(id));
  });

// Adds to the stored conversation with this id. Gives a function that takes the addition back, false if
// there was nothing to add, or null if the two contradict each other.
async function addTo(stores, incoming) {
  const stored = await get(stores, incoming.id);
  const added = stored ? additions(stored, incoming) : { fields: incoming, messages: incoming.messages };
  if (!added) return null;
  const { fields, messages } = added;
  if (!messages.length && !Object.keys(fields).length) return false;
  await put(stores, { ...stored, ...fields, messages });
  if (!stored) return () => remove(incoming.id);
  const ids = new Set(messages.map(({ id }) => id));
  const before = { ...stored, messages: stored.messages.filter(({ id }) => ids.has(id)) };
  return () => restore(before, ids);
}

const restore = (before, addedIds) =>
  transact("readwrite", async (stores) => {
    for (const id of addedIds) {
      await stores.messages.delete([before.id, id]);
      await stores.images.delete([before.id, id]);
    }
    await put(stores, before);
  });

// A conversation that contradicts the stored one becomes a copy. A copy's id begins with the original's,
// so that the next import of the same file finds it.
async function mergeOne(stores, incoming) {
  const prefix = `${incoming.id}~`;
  const copyIds = await stores.conversations.getAllKeys(IDBKeyRange.bound(prefix, `${prefix}\uffff`));
  const copy = (id) => ({ ...incoming, id, title: `${incoming.title} (imported)` });
  for (const candidate of [incoming, ...copyIds.map(copy), copy(prefix + newId())]) {
    const undo = await addTo(stores, candidate);
    if (undo !== null) return undo;
  }
}

// Gives the number of conversations that were added or added to. If one fails, all are taken back.
// Each has its own transaction, because Chromium can fail one that writes more than 500 MiB.
export async function merge(conversations) {
  const undos = [];
  try {
    for (const incoming of conversations) {
      const undo = await transact("readwrite", (stores) => mergeOne(stores, incoming));
      if (undo) undos.push(undo);
    }
  } catch (error) {
    for (const undo of undos.reverse()) await undo().catch(() => (error.partlyImported = true));
    throw error;
  }
  return undos.length;
}

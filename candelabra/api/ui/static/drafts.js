// What has been typed or attached and not yet sent. Each draft belongs to one place in one chat, and to this
// tab, in which it outlives a reload: the text in sessionStorage, the attachments, too large for it, in
// IndexedDB.

import { newId } from "./conversation.js";
import { notify } from "./dom.js";
import { linkedChat } from "./route.js";
import { count } from "./units.js";
import { openDB } from "./vendor/idb.js";

export const UNSENT_CHAT = ""; // stands for the id of the new chat, until its first message is sent
export const COMPOSER = "composer";

const ENTRY = "candelabra.1.drafts";
const FIRST_RELEASE_ENTRY = "candelabra.1.draft"; // one text, for whichever chat was on show
const LIFETIME = 7 * 86_400_000; // milliseconds; a tab that is closed leaves its attachments behind
const STORE = "images"; // it holds text files too

const chats = new Map(); // chat's id → place → { text, attachments }
const storeKeys = new Map(); // attachment → its key in the database, [time, id]
const unkept = new Set(); // those that the database has not taken
let textIsKept = true;
let connection = null;

// Apart from the chats' database, whose version then stays one that earlier releases can open.
const database = async () =>
  (connection ??= openDB("candelabra-drafts", 1, {
    upgrade: (database) => database.createObjectStore(STORE),
    blocking: (_, __, { target }) => target.close(),
  }));

// The chat's drafts, by place. After a change to them, call `keepDrafts`.
export function draftsOf(chat) {
  if (!chats.has(chat)) chats.set(chat, new Map());
  return chats.get(chat);
}

export function draftAt(drafts, place) {
  if (!drafts.has(place)) drafts.set(place, { text: "", attachments: [] });
  return drafts.get(place);
}

export function moveDrafts(from, to) {
  chats.set(to, draftsOf(from));
  dropDrafts(from);
}

export function dropDrafts(chat) {
  chats.delete(chat);
  keepDrafts();
}

function filledDrafts() {
  return [...chats]
    .flatMap(([chat, drafts]) =>
      [...drafts].map(([place, { text, attachments }]) => ({ chat, place, text, attachments })),
    )
    .filter(({ text, attachments }) => text || attachments.length);
}

export function keepDrafts() {
  const drafts = filledDrafts();
  keepAttachments(new Set(drafts.flatMap(({ attachments }) => attachments)));
  const entries = drafts.map((draft) => ({
    ...draft,
    attachments: draft.attachments.map((attachment) => storeKeys.get(attachment)),
  }));
  try {
    sessionStorage.setItem(ENTRY, JSON.stringify(entries));
    textIsKept = true;
  } catch {
    textIsKept = !entries.length;
  }
}

function keepAttachments(attachments) {
  for (const [attachment, key] of storeKeys) {
    if (attachments.has(attachment)) continue;
    storeKeys.delete(attachment);
    unkept.delete(attachment);
    deleteAttachments(key);
  }
  for (const attachment of attachments) {
    if (storeKeys.has(attachment)) continue;
    const key = [Date.now(), newId()];
    storeKeys.set(attachment, key);
    unkept.add(attachment);
    database()
      .then((store) => store.put(STORE, attachment, key))
      .then(() => unkept.delete(attachment))
      .catch(() => {}); // the browser then asks before the page is left
  }
}

function deleteAttachments(keys) {
  database()
    .then((store) => store.delete(STORE, keys))
    .catch(() => {}); // they go when their lifetime is over
}

function storedEntries() {
  try {
    const text = sessionStorage.getItem(FIRST_RELEASE_ENTRY);
    sessionStorage.removeItem(FIRST_RELEASE_ENTRY);
    const older = text ? [{ chat: linkedChat() ?? UNSENT_CHAT, place: COMPOSER, text, attachments: [] }] : [];
    return [...JSON.parse(sessionStorage.getItem(ENTRY) ?? "[]"), ...older];
  } catch {
    return [];
  }
}

async function restore() {
  let lost = 0;
  for (const { chat, place, text, attachments: keys = [] } of storedEntries()) {
    const attachments = [];
    for (const key of keys) {
      const attachment = await database()
        .then((store) => store.get(STORE, key))
        .catch(() => null);
      if (attachment) {
        attachments.push(attachment);
        storeKeys.set(attachment, key);
      } else {
        lost += 1;
      }
    }
    draftsOf(chat).set(place, { text, attachments });
  }
  if (lost) notify(`The browser did not keep ${count(lost, "file")} that you had attached.`, true);
  keepDrafts();
  deleteAttachments(IDBKeyRange.upperBound([Date.now() - LIFETIME]));
}

await restore();
addEventListener("beforeunload", (event) => (!textIsKept || unkept.size) && event.preventDefault());

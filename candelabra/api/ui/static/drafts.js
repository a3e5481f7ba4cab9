// What has been typed or attached and not yet sent. Each draft belongs to one place in one chat, and to this
// tab, in which it outlives a reload: the text in sessionStorage, the images, too large for it, in IndexedDB.

import { newId } from "./conversation.js";
import { notify } from "./dom.js";
import { linkedChat } from "./route.js";
import { count } from "./units.js";
import { openDB } from "./vendor/idb.js";

export const UNSENT_CHAT = ""; // stands for the id of the new chat, until its first message is sent
export const COMPOSER = "composer";

const ENTRY = "candelabra.1.drafts";
const FIRST_RELEASE_ENTRY = "candelabra.1.draft"; // one text, for whichever chat was on show
const IMAGE_LIFETIME = 7 * 86_400_000; // milliseconds; a tab that is closed leaves its images behind

const chats = new Map(); // chat's id → place → { text, images }
const imageKeys = new Map(); // data URL → its key in the database, [time, id]
const unkeptImages = new Set(); // those that the database has not taken
let textIsKept = true;
let connection = null;

// Apart from the chats' database, whose version then stays one that earlier releases can open.
const database = async () =>
  (connection ??= openDB("candelabra-drafts", 1, {
    upgrade: (database) => database.createObjectStore("images"),
    blocking: (_, __, { target }) => target.close(),
  }));

// The chat's drafts, by place. After a change to them, call `keepDrafts`.
export function draftsOf(chat) {
  if (!chats.has(chat)) chats.set(chat, new Map());
  return chats.get(chat);
}

export function draftAt(drafts, place) {
  if (!drafts.has(place)) drafts.set(place, { text: "", images: [] });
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
      [...drafts].map(([place, { text, images }]) => ({ chat, place, text, images })),
    )
    .filter(({ text, images }) => text || images.length);
}

export function keepDrafts() {
  const drafts = filledDrafts();
  keepImages(new Set(drafts.flatMap(({ images }) => images)));
  const entries = drafts.map((draft) => ({
    ...draft,
    images: draft.images.map((url) => imageKeys.get(url)),
  }));
  try {
    sessionStorage.setItem(ENTRY, JSON.stringify(entries));
    textIsKept = true;
  } catch {
    textIsKept = !entries.length;
  }
}

function keepImages(urls) {
  for (const [url, key] of imageKeys) {
    if (urls.has(url)) continue;
    imageKeys.delete(url);
    unkeptImages.delete(url);
    deleteImages(key);
  }
  for (const url of urls) {
    if (imageKeys.has(url)) continue;
    const key = [Date.now(), newId()];
    imageKeys.set(url, key);
    unkeptImages.add(url);
    database()
      .then((store) => store.put("images", url, key))
      .then(() => unkeptImages.delete(url))
      .catch(() => {}); // the browser then asks before the page is left
  }
}

function deleteImages(keys) {
  database()
    .then((store) => store.delete("images", keys))
    .catch(() => {}); // they go when their lifetime is over
}

function storedEntries() {
  try {
    const text = sessionStorage.getItem(FIRST_RELEASE_ENTRY);
    sessionStorage.removeItem(FIRST_RELEASE_ENTRY);
    const older = text ? [{ chat: linkedChat() ?? UNSENT_CHAT, place: COMPOSER, text, images: [] }] : [];
    return [...JSON.parse(sessionStorage.getItem(ENTRY) ?? "[]"), ...older];
  } catch {
    return [];
  }
}

async function restore() {
  let lost = 0;
  for (const { chat, place, text, images: keys } of storedEntries()) {
    const images = [];
    for (const key of keys) {
      const url = await database()
        .then((store) => store.get("images", key))
        .catch(() => null);
      if (url) {
        images.push(url);
        imageKeys.set(url, key);
      } else {
        lost += 1;
      }
    }
    draftsOf(chat).set(place, { text, images });
  }
  if (lost) notify(`The browser did not keep ${count(lost, "image")} that you had attached.`, true);
  keepDrafts();
  deleteImages(IDBKeyRange.upperBound([Date.now() - IMAGE_LIFETIME]));
}

await restore();
addEventListener("beforeunload", (event) => (!textIsKept || unkeptImages.size) && event.preventDefault());

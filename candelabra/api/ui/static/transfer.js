// Export and import, and the warning that offers an export when the browser will not save.

import { element, find, notify, setText } from "./dom.js";
import { readExport, writeExport } from "./format.js";
import { add, flush, library, list, readAll } from "./library.js";
import { count, size } from "./units.js";

// By the reader's calendar, as in 2027-01-31.
function today() {
  const now = new Date();
  return new Date(now - 60_000 * now.getTimezoneOffset()).toISOString().slice(0, 10);
}

export async function exportChats(heads) {
  const conversations = await readAll(heads);
  const missing = heads.length - conversations.length;
  if (missing) notify(`The browser could not read ${count(missing, "chat")}, which the export lacks.`, true);
  else if (library.unreadable)
    notify("The browser's storage cannot be read, so only this tab's chats are exported.", true);
  else if (!heads.length) notify("There are no chats to export.");
  if (!conversations.length) return;
  const file = writeExport(conversations);
  try {
    await file.slice(-1).text(); // a Blob that the browser has no room for fails only when it is read
  } catch {
    const remedy = "Try again in a minute, or export the chats one by one.";
    return notify(`The browser has no room for an export of ${size(file.size)}. ${remedy}`, true);
  }
  const href = URL.createObjectURL(file);
  const name = heads.length === 1 ? heads[0].title.slice(0, 60) : today();
  element("a", { href, download: `candelabra-${name.replace(/[^\p{L}\p{N}]+/gu, "-")}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const reason = (error) =>
  error.name === "QuotaExceededError" ? "the browser's storage is full" : error.message;

async function importFile(file) {
  notify(`Reading ${file.name}…`, false, true);
  try {
    const conversations = await readExport(file);
    const changed = await add(conversations);
    const known = conversations.length - changed;
    return { note: `Imported ${count(changed, "chat")}.${known ? ` Already here: ${known}.` : ""}` };
  } catch (error) {
    const what = error.partlyImported ? "Only some chats were" : "Nothing was";
    return { note: `${what} imported from ${file.name}: ${reason(error)}`, failed: true };
  }
}

export async function importChats(files) {
  const outcomes = [];
  for (const file of files) outcomes.push(await importFile(file));
  const failed = outcomes.some((outcome) => outcome.failed);
  if (outcomes.length) notify(outcomes.map(({ note }) => note).join("\n"), failed);
}

for (const button of document.querySelectorAll(".export-all")) {
  button.addEventListener("click", async () => exportChats(await list()));
}
find("#import").addEventListener("click", () => find("#import-file").click());
find("#import-file").addEventListener("change", async ({ target }) => {
  await importChats(target.files);
  target.value = "";
});

find("#save-again").addEventListener("click", flush);
library.addEventListener("change", () => {
  find("#unsaved").hidden = !library.failure;
  if (library.failure) setText(find("#unsaved-cause"), reason(library.failure).replace(/\.$/, ""));
});

// The box in which a message is written, and images are pasted, dropped or picked.

import { find, fitHeight, setText, submitOnEnter, touchScreen } from "./dom.js";
import { readImage, showRemovable } from "./images.js";

const DRAFT = "candelabra.1.draft";
const draft = find("#draft");
let images = [];
let reading = 0; // files
let allowed = false;

const sendable = () => allowed && !reading && Boolean(draft.value.trim() || images.length);
const showSend = () => (find("#send").disabled = !sendable());

export const showRefusal = (text) => setText(find("#refusal"), text);

// On a touch screen, focus would raise the keyboard over the conversation.
export const focusDraft = () => touchScreen.matches || draft.focus();

export function showComposer({ canAsk, busy }) {
  allowed = canAsk;
  if (document.activeElement === find(busy ? "#send" : "#stop")) focusDraft();
  find("#send").hidden = busy;
  find("#stop").hidden = !busy;
  showSend();
}

function draftChanged() {
  showSend();
  fitHeight(draft);
  try {
    sessionStorage.setItem(DRAFT, draft.value);
  } catch {} // then it only fails to outlive a reload
}

function showImages() {
  showRemovable(find("#attachments"), images, () => {
    showSend();
    focusDraft();
  });
  showSend();
}

async function attach(files) {
  showRefusal("");
  reading += 1;
  showSend();
  for (const file of [...files]) {
    await readImage(file).then(
      (image) => images.push(image),
      (error) => showRefusal(error.message),
    );
  }
  reading -= 1;
  showImages();
}

export function onCompose({ send, stop }) {
  find("#stop").addEventListener("click", stop);
  find("#composer").addEventListener("submit", async (event) => {
    event.preventDefault();
    const [text, sent] = [draft.value, [...images]];
    if (!sendable() || !(await send(text, sent))) return;
    // What was added while the server considered it is the next draft.
    if (draft.value.startsWith(text)) draft.value = draft.value.slice(text.length);
    images = images.filter((image) => !sent.includes(image));
    showImages();
    draftChanged();
  });
}

draft.addEventListener("input", draftChanged);
submitOnEnter(draft);

draft.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside it.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
});
find("#attach").addEventListener("click", () => find("#image-file").click());
find("#image-file").addEventListener("change", ({ target }) => {
  attach(target.files);
  target.value = "";
});
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser leaves the page to show the file
    find("#composer").classList.toggle("dropping", type === "dragover");
    if (type === "drop") attach(event.dataTransfer.files);
  });
}

try {
  draft.value ||= sessionStorage.getItem(DRAFT) ?? "";
} catch {}
draftChanged();

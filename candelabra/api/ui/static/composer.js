// The box in which a message is written, and images are pasted, dropped or picked.

import { find, fitHeight, setText, submitOnEnter, touchScreen } from "./dom.js";
import { COMPOSER, draftAt, draftsOf, keepDrafts, UNSENT_CHAT } from "./drafts.js";
import { readImage, showRemovable } from "./images.js";
import { monitor } from "./monitor.js";
import { linkedChat } from "./route.js";

const box = find("#draft");
// Both are kept by draft, so that what arrives late goes to the chat that it is meant for.
const refusals = new WeakMap();
const filesBeingRead = new WeakMap();
const draftIn = (chat) => draftAt(draftsOf(chat), COMPOSER);
let draft = draftIn(linkedChat() ?? UNSENT_CHAT);
let allowed = false;

const isEmpty = () => !draft.text.trim() && !draft.images.length;
const sendable = () => allowed && !filesBeingRead.get(draft) && !isEmpty();

// On a touch screen, focus would raise the keyboard over the conversation. And until the server has shown
// that it needs no key, a key could be typed here by mistake.
export function focusDraft() {
  if (touchScreen.matches || monitor.health.status === "connecting") return;
  (monitor.needsKey ? find("#key-form input") : box).focus();
}

export function showDraft(chat) {
  if (draft === draftIn(chat)) return;
  draft = draftIn(chat);
  drawAll();
}

export function showRefusal(chat, text) {
  refusals.set(draftIn(chat), text);
  draw();
}

// Hands what was being written in a chat that is gone to the new chat.
export function rescueDraft(chat) {
  const [from, to] = [draftIn(chat), draftIn(UNSENT_CHAT)];
  to.text = [to.text, from.text].filter(Boolean).join("\n\n");
  to.images.push(...from.images);
}

export function showComposer({ canAsk, busy }) {
  allowed = canAsk;
  if (busy && document.activeElement === find("#send")) focusDraft();
  if (!busy && document.activeElement === find("#stop")) {
    // A second Enter on Stop must not reach the box, where it would send.
    if (find("#stop").matches(":focus-visible") && !isEmpty()) find("#composer").focus();
    else focusDraft();
  }
  find("#stop").hidden = !busy;
  draw();
}

function draw() {
  find("#send").disabled = !sendable();
  setText(find("#refusal"), refusals.get(draft) ?? "");
}

function drawAll() {
  if (box.value !== draft.text) box.value = draft.text;
  fitHeight(box);
  showRemovable(find("#attachments"), draft.images, () => {
    keepDrafts();
    draw();
    focusDraft();
  });
  draw();
}

async function attach(files) {
  const target = draft;
  refusals.delete(target);
  filesBeingRead.set(target, (filesBeingRead.get(target) ?? 0) + 1);
  draw();
  for (const file of [...files]) {
    await readImage(file).then(
      (image) => target.images.push(image),
      (error) => refusals.set(target, error.message),
    );
  }
  filesBeingRead.set(target, filesBeingRead.get(target) - 1);
  keepDrafts();
  drawAll();
}

export function onCompose({ send, stop }) {
  find("#stop").addEventListener("click", stop);
  find("#composer").addEventListener("submit", async (event) => {
    event.preventDefault();
    const [source, text, images] = [draft, draft.text, [...draft.images]];
    if (!sendable() || !(await send(text, images))) return;
    // What was added while the server considered it is the next draft.
    if (source.text.startsWith(text)) source.text = source.text.slice(text.length);
    source.images = source.images.filter((image) => !images.includes(image));
    keepDrafts();
    drawAll();
  });
}

box.addEventListener("input", () => {
  draft.text = box.value;
  keepDrafts();
  fitHeight(box);
  draw();
});
submitOnEnter(box);

box.addEventListener("paste", (event) => {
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

draft.text += box.value; // typed before this script had loaded
keepDrafts();
drawAll();

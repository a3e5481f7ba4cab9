// The box in which a message is written, with its attachments and what was refused.

import { readAttachment, showRemovable } from "./attachments.js";
import { find, fitHeight, setText, submitOnEnter, touchScreen } from "./dom.js";
import { COMPOSER, draftAt, draftsOf, keepDrafts, UNSENT_CHAT } from "./drafts.js";
import { monitor } from "./monitor.js";
import { linkedChat } from "./route.js";

const box = find("#draft");
// Both are kept by draft, so that what arrives late goes to the chat that it is meant for.
const refusals = new WeakMap();
const filesBeingRead = new WeakMap();
const draftIn = (chat) => draftAt(draftsOf(chat), COMPOSER);
let draft = draftIn(linkedChat() ?? UNSENT_CHAT);
let allowed = false;

const isEmpty = () => !draft.text.trim() && !draft.attachments.length;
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

// `refusal` has a `text`, and `untilReady` if that holds only until the server is ready. Null shows none.
export function showRefusal(chat, refusal) {
  refusals.set(draftIn(chat), refusal && { ...refusal, time: performance.now() });
  draw();
}

// Hands what was being written in a chat that is gone to the new chat.
export function rescueDraft(chat) {
  const [from, to] = [draftIn(chat), draftIn(UNSENT_CHAT)];
  to.text = [to.text, from.text].filter(Boolean).join("\n\n");
  to.attachments.push(...from.attachments);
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
  const { text = "", untilReady, time } = refusals.get(draft) ?? {};
  const isOver = untilReady && monitor.lastReady > time;
  setText(find("#refusal"), isOver ? "That was not sent. The server is ready now, so send it again." : text);
}

function drawAll() {
  if (box.value !== draft.text) box.value = draft.text;
  fitHeight(box);
  showRemovable(find("#attachments"), draft.attachments, () => {
    keepDrafts();
    draw();
    focusDraft();
  });
  draw();
}

export async function attach(files) {
  const target = draft;
  const faults = [];
  refusals.delete(target);
  filesBeingRead.set(target, (filesBeingRead.get(target) ?? 0) + 1);
  draw();
  for (const file of files) {
    await readAttachment(file).then(
      (attachment) => target.attachments.push(attachment),
      (error) => faults.push(`${file.name} ${error.message}`),
    );
  }
  if (faults.length) refusals.set(target, { text: faults.join("\n") });
  filesBeingRead.set(target, filesBeingRead.get(target) - 1);
  keepDrafts();
  drawAll();
}

export function onCompose({ send, stop }) {
  find("#stop").addEventListener("click", stop);
  find("#composer").addEventListener("submit", async (event) => {
    event.preventDefault();
    const [source, text, attachments] = [draft, draft.text, [...draft.attachments]];
    if (!sendable() || !(await send(text, attachments))) return;
    // What was added while the server considered it is the next draft.
    if (source.text.startsWith(text)) source.text = source.text.slice(text.length);
    source.attachments = source.attachments.filter((one) => !attachments.includes(one));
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

draft.text += box.value; // typed before this script had loaded
keepDrafts();
drawAll();

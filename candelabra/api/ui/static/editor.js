// The form in which a sent message is edited. What it holds is a draft, so it is still there after a look
// at another version or chat.

import { showRemovable } from "./attachments.js";
import { focusDraft } from "./composer.js";
import { element, fitHeight, submitOnEnter } from "./dom.js";
import { keepDrafts } from "./drafts.js";

// `resend` gives whether the server accepted. `close` is called when the draft is sent or given up.
export function editor(draft, resend, close) {
  const strip = element("div.attachments");
  const text = element("textarea", { "aria-label": "Edited text", rows: 1, dir: "auto", oninput });
  text.value = draft.text;
  requestAnimationFrame(() => fitHeight(text)); // once it is in the document
  showRemovable(strip, draft.attachments, () => {
    keepDrafts();
    text.focus();
  });
  submitOnEnter(text);

  function oninput() {
    draft.text = text.value;
    keepDrafts();
    fitHeight(text);
  }
  async function onsubmit(event) {
    event.preventDefault();
    if (!draft.text.trim() && !draft.attachments.length) return;
    text.readOnly = true; // what was typed from now on would be in neither the message nor a draft
    const accepted = await resend(draft.text, [...draft.attachments]);
    text.readOnly = false;
    if (!accepted) return;
    close();
    focusDraft();
  }
  function onkeydown(event) {
    if (event.key !== "Escape" || event.isComposing) return;
    event.preventDefault();
    close();
  }
  const cancel = element("button", { type: "button", onclick: close }, "Cancel");
  const buttons = element("div.buttons", {}, cancel, element("button.primary.asks", {}, "Resend"));
  return element("form.editor", { onsubmit, onkeydown }, strip, text, buttons);
}

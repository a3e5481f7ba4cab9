// Start the page, follow its address, and take the keyboard's shortcuts.

import { showChat, stop } from "./chat.js";
import { focusDraft } from "./composer.js";
import { find } from "./dom.js";
import "./incoming-files.js";
import { watchServer } from "./monitor.js";
import "./readiness.js";
import { reveal, unmark } from "./reveal.js";
import { linkedChat, NEW_CHAT, STATUS, takeLinkedHit } from "./route.js";
import "./settings-dialog.js";
import { closeDrawer, focusSearch } from "./sidebar.js";
import { showStatus } from "./status.js";

async function follow() {
  const status = location.hash === STATUS;
  find("#chat").hidden = status;
  find("#status").hidden = !status;
  find("#open-status").ariaCurrent = status ? "page" : null;
  unmark();
  if (status) return showStatus();
  focusDraft();
  const [id, hit] = [linkedChat(), takeLinkedHit()];
  await showChat(id);
  if (hit && id === linkedChat()) await reveal(hit);
}

addEventListener("keydown", (event) => {
  if (find("dialog[open]") || event.defaultPrevented || event.isComposing) return;
  const command = event.ctrlKey || event.metaKey;
  const key = event.key?.toLowerCase(); // autofill sends none
  if (command && !event.shiftKey && key === "k") {
    focusSearch();
  } else if (command && event.shiftKey && key === "o") {
    location.hash = NEW_CHAT;
    closeDrawer();
    focusDraft();
  } else {
    if (key === "escape" && !find("#chat").hidden) stop();
    return;
  }
  event.preventDefault();
});

// The first click of a double click can put another button under the pointer, such as Resend after Edit.
let clicked = null; // the name of the button that got the first click
function ignoreStrayClick(event) {
  const button = event.target.closest("button");
  const name = button?.ariaLabel ?? button?.textContent;
  if (event.detail <= 1) {
    clicked = name;
  } else if (button && name !== clicked) {
    event.preventDefault();
    event.stopPropagation();
  }
}

addEventListener("click", ignoreStrayClick, { capture: true });
addEventListener("hashchange", follow);
find("#search").addEventListener("input", unmark);
watchServer();
follow();

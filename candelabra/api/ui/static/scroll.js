// Keep the end of the conversation in view as it grows, unless the reader has moved away from it.

import { find } from "./dom.js";

const scroller = find("#transcript");
const distance = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
let following = true;
let isPressed = false; // what is being clicked or selected must not move from under the pointer
let lastTop = 0;

function settle() {
  if (!scroller.clientHeight) return; // another view is on show
  if (following && !isPressed) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  find("#to-end").hidden = distance() < 120;
}

export function followEnd() {
  [following, isPressed] = [true, false];
  settle();
}

export const stopFollowing = () => (following = false);

scroller.addEventListener("pointerdown", ({ button }) => (isPressed = button === 0));
for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(type, () => {
    isPressed = false;
    setTimeout(settle); // after the click, which may end the following
  });
}
scroller.addEventListener("scroll", () => {
  if (distance() < 4) following = true;
  else if (scroller.scrollTop < lastTop) following = false;
  settle();
});
// What the reader unfolds should stay where it is.
scroller.addEventListener("click", ({ target }) => {
  if (target.closest("summary, button") && !target.closest("[aria-busy=true]")) following = false;
});
find("#to-end").addEventListener("click", followEnd);

const observer = new ResizeObserver(settle);
observer.observe(scroller);
observer.observe(find("#messages"));

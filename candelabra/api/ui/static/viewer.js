// The dialog that shows a whole attachment. It has an entry in the browser's history, so that Back closes it.

import { element, find, setText } from "./dom.js";

const MOST_ZOOM = 16;
const dialog = find("#viewer");
const frame = find("#viewed");
let zoom = 1; // times the size at which the image fits

function open(title, content) {
  setText(find("#viewer-title"), title);
  frame.replaceChildren(content);
  find("#zoom-in").hidden = find("#zoom-out").hidden = content.nodeName !== "IMG";
  history.pushState({ ...history.state, viewer: true }, "");
  dialog.showModal();
  frame.scrollTo(0, 0);
  return content;
}

export function viewImage(src) {
  zoom = 1;
  open("Image", element("img", { src, alt: "The attached image, enlarged" }));
}

// Gives the node that holds the text.
export const viewText = ({ name, text }) => open(name, element("pre", {}, text));

// The spot of the image at `point` stays there, as far as the frame can scroll.
function zoomTo(wanted, point = middle()) {
  const image = find("img", frame);
  if (!image) return;
  const before = image.getBoundingClientRect();
  const fitted = before.width / zoom;
  zoom = Math.min(Math.max(wanted, 1), MOST_ZOOM);
  image.classList.toggle("zoomed", zoom > 1);
  image.style.width = zoom > 1 ? `${zoom * fitted}px` : "";
  const after = image.getBoundingClientRect();
  const growth = after.width / before.width;
  frame.scrollBy(
    after.x + growth * (point.x - before.x) - point.x,
    after.y + growth * (point.y - before.y) - point.y,
  );
}

function middle() {
  const { x, y, width, height } = frame.getBoundingClientRect();
  return { x: x + width / 2, y: y + height / 2 };
}

find("#zoom-in").addEventListener("click", () => zoomTo(zoom * 2));
find("#zoom-out").addEventListener("click", () => zoomTo(zoom / 2));
find("#close-viewer").addEventListener("click", () => dialog.close());
dialog.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
  const factor = { "+": 2, "=": 2, "-": 0.5 }[key];
  if (factor && !ctrlKey && !metaKey) zoomTo(zoom * factor);
});
dialog.addEventListener("click", (event) => {
  if (event.detail > 1) return; // the second half of the double click that opened it
  if (event.target.nodeName === "IMG") zoomTo(zoom > 1 ? 1 : 2, event);
  else if (event.target === dialog) dialog.close(); // its backdrop
});

// The entry goes with the dialog. One that a reload or Forward leads to has nothing to show.
const leaveEntry = () => history.state?.viewer && !dialog.open && history.back();
dialog.addEventListener("close", leaveEntry);
addEventListener("popstate", () => (dialog.open ? dialog.close() : leaveEntry()));
leaveEntry();

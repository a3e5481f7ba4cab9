// Make a node like another without replacing it. While a reply grows, a button that is being pressed, a
// sideways scroll, focus and the selection then all stay.

import { placeAt } from "./text-places.js";
import morphdom from "./vendor/morphdom.js";

const OPTIONS = {
  onBeforeElUpdated(node, model) {
    if (node.nodeName === "BUTTON" || node.isEqualNode(model)) return false; // a button has its own state
    // The security policy refuses a style that is set as an attribute, which is the library's way.
    if (model.hasAttribute("style")) node.style.cssText = model.style.cssText;
    return true;
  },
};

// Each end of the selection, with the number of characters before it in `root` if that is where it lies.
function selectionEnds(root) {
  const { anchorNode, anchorOffset, focusNode, focusOffset } = getSelection();
  return [
    [anchorNode, anchorOffset],
    [focusNode, focusOffset],
  ].map((place) => {
    if (!root.contains(place[0])) return { place };
    const before = new Range();
    before.setStart(root, 0);
    before.setEnd(...place);
    return { place, index: before.toString().length };
  });
}

export function morph(node, model) {
  const ends = selectionEnds(node);
  morphdom(node, model, OPTIONS);
  // A text that has grown, or has been highlighted anew, has lost the selection's ends.
  if (selectionEnds(node).every(({ index }, end) => index === ends[end].index)) return;
  const places = ends.map(({ place, index }) => (index === undefined ? place : placeAt(node, index)));
  getSelection().setBaseAndExtent(...places.flat());
}

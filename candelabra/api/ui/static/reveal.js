// Show a search's hit: turn to its version, unfold what hides it, mark the words, and scroll to the first.

import { showMessage } from "./chat.js";
import { find } from "./dom.js";
import { fold, unfold, wordsOf } from "./fold.js";
import { librariesLoaded } from "./markdown.js";
import { stopFollowing } from "./scroll.js";
import { placeAt } from "./text-places.js";
import { viewText } from "./viewer.js";

const MOST_MARKS = 200; // for each word
const PARTS = { content: ".content, .bubble, .tool pre", reasoning: ".reasoning", calls: ".calls" };

export const unmark = () => CSS.highlights?.delete("found");

function rangesOf(word, root) {
  const text = root.textContent;
  const folded = fold(text);
  const bounds = [];
  for (let at = 0; bounds.length < 2 * MOST_MARKS && (at = folded.indexOf(word, at)) >= 0;) {
    bounds.push(at, (at += word.length));
  }
  const places = unfold(text, bounds).map((index) => placeAt(root, index));
  return Array.from({ length: places.length / 2 }, (_, index) => {
    const range = new Range();
    range.setStart(...places[2 * index]);
    range.setEnd(...places[2 * index + 1]);
    return range;
  });
}

// A range has no scrollIntoView, and the element around it can be many screens long or wide.
function scrollTo(range) {
  for (let frame = range.startContainer; (frame = frame.parentElement);) {
    const { overflowX, overflowY } = getComputedStyle(frame);
    const [spot, box] = [range.getBoundingClientRect(), frame.getBoundingClientRect()];
    if (overflowY === "auto") frame.scrollTop += spot.top - box.top - box.height / 3;
    const isAside = spot.left < box.left || spot.right > box.right;
    if (overflowX === "auto" && isAside) frame.scrollLeft += spot.left - box.left - box.width / 3;
  }
}

async function unfoldReasoning(node) {
  const details = find("details", node);
  if (!details || details.open) return;
  details.open = true;
  await new Promise((done) => details.addEventListener("toggle", done, { once: true })); // which draws it
}

export async function reveal({ message: id, part, find: query = "" }) {
  const { message, node } = showMessage(id) ?? {};
  if (!node) return;
  if (part === "reasoning") await unfoldReasoning(node);
  await librariesLoaded();
  if (!node.checkVisibility()) return; // the reader has moved on
  node.scrollIntoView();
  const file = message.text_files?.[part];
  const root = file ? viewText(file) : (find(PARTS[part] ?? PARTS.content, node) ?? node);
  const ranges = wordsOf(query).flatMap((word) => rangesOf(word, root));
  CSS.highlights?.set("found", new Highlight(...ranges));
  if (ranges.length) scrollTo(ranges[0]);
  stopFollowing();
}

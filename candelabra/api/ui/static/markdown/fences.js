// Fenced code, taken from the source byte for byte. CommonMark would turn a tab into spaces inside a list,
// and would end the block at a line that is indented less than the list.

import { isIndentedCode, lineText } from "./lines.js";

export const FENCE = /^(`{3,}(?!.*`)|~{3,})(.*)/s;

function sharedLength(line, margin) {
  let length = 0;
  while (length < margin.length && line[length] === margin[length]) length += 1;
  return length;
}

// Takes off the `margin` that the list or quote put before each line, and no more than all lines have.
function withoutMargin(lines, margin) {
  for (const line of lines) {
    const length = sharedLength(line, margin);
    // A blank line needs no margin, and models often leave it out before a tab.
    if (!/^(\t|\s*$)/.test(line.slice(length))) margin = margin.slice(0, length);
  }
  return lines.map((line) => line.slice(sharedLength(line, margin))).join("");
}

function fence(state, start, end, silent) {
  const [, marker, info] = lineText(state, start).match(FENCE) ?? [];
  if (!marker || isIndentedCode(state, start)) return false;
  if (silent) return true;

  const closing = RegExp(`^${marker}+[ \t]*$`);
  const closes = (line) => closing.test(lineText(state, line)) && !isIndentedCode(state, line);
  const inside = (line) => line < end && state.sCount[line] >= 0; // -1 marks a line that left its quote
  let last = start + 1;
  while (inside(last) && !closes(last)) last += 1;
  state.line = inside(last) ? last + 1 : last;

  const [opening, ...lines] = state.env.lines.slice(start, last);
  const margin = opening.slice(0, opening.indexOf(marker)).replace(/[^>\s]/g, " ");
  const content = withoutMargin(lines, margin).replace(/\r?\n$/, "");
  Object.assign(state.push("fence", "code", 0), { info: info.trim(), content });
  return true;
}

export function fences(parser) {
  parser.core.ruler.before("normalize", "source_lines", ({ env, src }) => {
    env.lines = src.match(/[^\r\n]*(?:\r\n?|\n|$)/g);
  });
  parser.block.ruler.at("fence", fence, { alt: ["paragraph", "blockquote", "list"] });
}

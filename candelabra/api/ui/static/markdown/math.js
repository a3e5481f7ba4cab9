// TeX between $, $$, \( or \[. Dollar signs also stand in prices and shell variables, which stay text.

import { FENCE } from "./fences.js";
import { lineText, pushTextBlock } from "./lines.js";

const FORMS = [
  { kind: "display", pattern: /\\\[((?:(?!\\\[)[^`])+?)\\\]/y },
  { kind: "inline", pattern: /\\\(((?:(?!\\\()[^`])+?)\\\)/y },
  { kind: "display", pattern: /(?<!\$)\$\$(?!\$)((?:\\[^]|\$(?!\$)|[^\\$`])+)\$\$(?!\$)/y },
  { kind: "inline", pattern: /(?<!\$)\$(?!\s)((?:\\.|[^\\$`\n])+)(?<!\s)\$(?!\$)/y },
];
const CODE_SPAN = /(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)/y;

// Whether `tex`, found between dollar signs, is meant as a formula.
function isFormula(before, tex, after) {
  if (/\\[a-z]|^[_^]/i.test(tex)) return true; // also inside a word, as in H$_2$O
  if (/[a-z\d]/i.test(before)) return false; // US$5 or US$ 7
  if (/^[\w({]/.test(after) && !/^(st|nd|rd|th|s)\b/.test(after)) return false; // $HOME:$PATH, not $n$th
  if (/^\s*[),.;:]\s|[(:]\s*$/.test(tex)) return false; // in dollars ($) or pesos ($)
  const isProse = /[a-z]{3}/i.test(tex) && /\s/.test(tex) && !/[\\^_=+{<>]/.test(tex);
  return !isProse && Boolean(tex.trim());
}

// The formula that begins at this index of `text`, if one does.
export function formulaAt(text, index) {
  for (const { kind, pattern } of FORMS) {
    pattern.lastIndex = index;
    const [source, tex] = pattern.exec(text) ?? [];
    if (!source) continue;
    const after = text.slice(index + source.length, index + source.length + 3);
    if (source[0] === "\\" || isFormula(text[index - 1] ?? "", tex, after)) return { kind, source };
  }
  return null;
}

// The length of the formula, code span or escape at this index, inside which nothing is markup; else 1.
export function opaqueLength(text, index) {
  if (text[index] === "`") {
    CODE_SPAN.lastIndex = index;
    return CODE_SPAN.exec(text)?.[0].length ?? 1;
  }
  if (text[index] === "\\") return formulaAt(text, index)?.source.length ?? 2;
  return (text[index] === "$" && formulaAt(text, index)?.source.length) || 1;
}

function inlineFormula(state, silent) {
  const formula = "$\\".includes(state.src[state.pos]) && formulaAt(state.src, state.pos);
  if (!formula || state.pos + formula.source.length > state.posMax) return false;
  if (!silent) Object.assign(state.push("math", "", 0), { info: formula.kind, content: formula.source });
  state.pos += formula.source.length;
  return true;
}

// The index at which a display formula opens that `text` does not close, or -1.
function unclosedAt(text) {
  for (let index = 0; index < text.length; index += opaqueLength(text, index)) {
    if (["$$", "\\["].includes(text.slice(index, index + 2)) && !formulaAt(text, index)) return index;
  }
  return -1;
}

// The last line of a formula that line `start` leaves open, or null. `before` is the text up to that line.
function lastLine(state, start, end, before) {
  let text = before + lineText(state, start);
  const index = unclosedAt(text);
  if (index < before.length) return null;
  const opener = text.slice(index, index + 2);
  const alone = lineText(state, start).trim() === opener; // surely a formula, so it may hold blank lines
  let firstBlank = null;
  let line = start + 1;
  for (; line < end && !FENCE.test(lineText(state, line)); line += 1) {
    if (state.isEmpty(line)) firstBlank ??= line;
    if (firstBlank && !alone) return null;
    const longer = `${text}\n${lineText(state, line)}`;
    if (lineText(state, line).includes(opener === "$$" ? "$$" : "\\]")) {
      if (!alone && !formulaAt(longer, index)) return null;
      return lastLine(state, line, end, `${text}\n`) ?? line; // the next one may open in the same line
    }
    text = longer;
  }
  return alone ? (firstBlank ?? line) - 1 : null; // the reply is still growing, or was cut off
}

// Keeps the lines of a formula together, so that one that begins with +, - or = is no list or heading.
function formulaLines(state, start, end, silent) {
  const last = lastLine(state, start, end, "");
  if (last === null) return false;
  if (silent) return true;
  pushTextBlock(state, "formula", "p", state.getLines(start, last + 1, state.blkIndent, false).trim());
  state.line = last + 1;
  return true;
}

export function math(parser) {
  parser.inline.ruler.before("escape", "math", inlineFormula);
  parser.block.ruler.before("lheading", "formula", formulaLines, { alt: ["paragraph"] });
  parser.renderer.rules.math = (tokens, index) =>
    `<span class="math ${tokens[index].info}">${parser.utils.escapeHtml(tokens[index].content)}</span>`;
}

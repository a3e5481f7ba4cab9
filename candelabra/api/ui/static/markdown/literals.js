// Signs that CommonMark takes for markup, and so removes, where a model means the signs themselves.

import MarkdownIt from "../vendor/markdown-it.js";
import { lineText } from "./lines.js";

const OPERAND_END = /[\p{Script=Latin}\p{Script=Greek}\d)\]}/\\.]/u;
const PYTHON_NAME = /^(__[a-z][a-z_\d]*__|(\*args|\*\*kwargs)\b(?!\*))/;

// Emphasis begins at the start of a word, so 2*3*4, x**2 + y**2 and src/*/test/* keep their stars.
function withLiteralStars(State) {
  return class extends State {
    scanDelims(start, canSplitWord) {
      const run = super.scanDelims(start, canSplitWord);
      const before = this.src[start - 1] ?? "";
      const after = this.src.slice(start + run.length, start + run.length + 40);
      const isPythonName = PYTHON_NAME.test(this.src.slice(start, start + 40));
      const isGlob = (run.length === 1 ? /^(\/|\.\w)/ : /^(\/[^\s*]*)?\/\*/).test(after); // *.py, **/tests/**
      if (OPERAND_END.test(before) || isPythonName || isGlob) run.can_open = false;
      // A double star may end inside a word, as in **A**pple.
      if ((run.length === 1 ? /^[a-z\d]/i : /^\d/).test(after) && OPERAND_END.test(before)) {
        run.can_close = false;
      }
      return run;
    }
  };
}

// A backslash escapes only what would else be markup, and nothing in a path or a regular expression.
function literalBackslash(state, silent) {
  const { src, pos } = state;
  if (src[pos] !== "\\") return false;
  const before = src.slice(Math.max(0, pos - 200), pos);
  const next = pos + 1 < state.posMax ? src[pos + 1] : "";
  const startsBlock = /(^|\n)(\\[-+]|\d+\\[.)])$/.test(`${before}\\${next}`);
  const inPath = /(\b[a-z]:|\\[a-z\d\\.]\S*)$/i.test(before);
  if (startsBlock || (/[*_`$|#~<>]/.test(next) && !inPath)) return false;
  const text = /[\\*_$~]/.test(next) ? `\\${next}` : "\\";
  if (!silent) state.pending += text;
  state.pos += text.length;
  return true;
}

// handlers[name]() is no link.
function literalEmptyLinks({ tokens }) {
  for (const { children } of tokens) {
    let inEmptyLink = false;
    for (const token of children ?? []) {
      const show = (content) => Object.assign(token, { type: "text", nesting: 0, content });
      if (token.type === "image" && !token.attrGet("src")) show(`![${token.content}]()`);
      if (token.type === "link_open") inEmptyLink = !token.attrGet("href");
      if (inEmptyLink && token.type === "link_open") show("[");
      if (inEmptyLink && token.type === "link_close") show("]()");
    }
  }
}

const standardRule = (name) => new MarkdownIt("zero").enable(name).block.ruler.getRules("")[0];

// Lets the standard block rule of this name begin only at a line that matches `pattern`.
function restrict(parser, name, pattern) {
  const rule = standardRule(name);
  const restricted = (state, start, ...rest) =>
    pattern.test(lineText(state, start)) && rule(state, start, ...rest);
  parser.block.ruler.at(name, restricted, { alt: ["paragraph", "blockquote", "list"] });
}

// One = or - under a line is an operator. Three or more make the line a heading.
function restrictUnderlines(parser) {
  const rule = standardRule("lheading");
  parser.block.ruler.at("lheading", (state, start, end) => {
    const tokenCount = state.tokens.length;
    if (rule(state, start, end, false) && lineText(state, state.line - 1).trim().length >= 3) return true;
    state.tokens.length = tokenCount;
    state.line = start;
    return false;
  });
}

export function literals(parser) {
  parser.disable(["reference", "entity"]); // "[1]: Wikipedia" would vanish, and "&lt;" would read "<"
  parser.inline.State = withLiteralStars(parser.inline.State);
  parser.inline.ruler.before("escape", "backslash", literalBackslash);
  parser.core.ruler.after("inline", "empty_links", literalEmptyLinks);
  restrict(parser, "blockquote", /^>[ \t]+\S/); // not >= 5, nor Python's >>>
  restrict(parser, "heading", /^#+[ \t].*[^#\s]/); // not a # with nothing after it
  restrictUnderlines(parser);
}

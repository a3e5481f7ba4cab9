// Markdown into HTML. Where it is in doubt whether a sign is markup, the sign is shown.

import MarkdownIt from "../vendor/markdown-it.js";
import { fences } from "./fences.js";
import { literals } from "./literals.js";
import { math } from "./math.js";
import { tables } from "./tables.js";

export const LINK_SCHEMES = /^(https?|mailto):/i;

const parser = new MarkdownIt({ breaks: true, linkify: true })
  .use(fences)
  .use(math)
  .use(tables)
  .use(literals);
const { escapeHtml } = parser.utils;
parser.validateLink = (url) => LINK_SCHEMES.test(url); // any other stays text
parser.normalizeLinkText = (url) => url;

// The one piece of HTML that counts, because a table's cell has no other way to break a line.
parser.inline.ruler.push("br", (state, silent) => {
  const [tag] = state.src.slice(state.pos, state.pos + 6).match(/^<br ?\/?>/i) ?? [];
  if (!tag) return false;
  if (!silent) state.push("hardbreak", "br", 0);
  state.pos += tag.length;
  return true;
});

parser.core.ruler.before("inline", "tasks", ({ tokens }) => {
  tokens.forEach((token, index) => {
    if (token.type !== "inline" || tokens[index - 2]?.type !== "list_item_open") return;
    const [box, mark] = token.content.match(/^\[([ xX])\] (?=\S)/) ?? [];
    if (!box) return;
    token.content = token.content.slice(box.length);
    tokens[index - 2].meta = { done: mark !== " " };
  });
});

// A browser would count the items itself, so the number that the model wrote is put there as text.
// So is a + or a bullet with nothing after it, which may well be an operator.
function listItem(tokens, index) {
  const { info: number, markup, meta: task } = tokens[index];
  const asText = number || markup === "+" || tokens[index + 1].type === "list_item_close";
  const marker = asText ? `<span class="marker">${number}${markup} </span>` : "";
  const box = task ? `<input type="checkbox" disabled${task.done ? " checked" : ""}>` : "";
  return `<li>${marker}${box}`;
}

function image(tokens, index) {
  const token = tokens[index];
  const [address, title] = [token.attrGet("src"), token.attrGet("title") ?? ""].map(escapeHtml);
  return `<a href="${address}" title="${title}">Image: ${escapeHtml(token.content) || address}</a>`;
}

// A display formula has lines of its own already.
function lineBreak(tokens, index) {
  const isDisplay = (token) => token?.type === "math" && token.info === "display";
  return isDisplay(tokens[index - 1]) || isDisplay(tokens[index + 1]) ? "\n" : "<br>\n";
}

// Code goes around the HTML parser, which would change its line ends.
function code(tokens, index, _, { codes }) {
  const { type, info, content } = tokens[index];
  codes.push({ info, text: type === "fence" ? content : content.replace(/\n$/, "") });
  return "<pre></pre>";
}

Object.assign(parser.renderer.rules, {
  list_item_open: listItem,
  image,
  softbreak: lineBreak,
  fence: code,
  code_block: code,
});

// The outermost blocks, each with its `html`, and the `codes` that belong into the <pre> elements there.
export function parseBlocks(source) {
  const tokens = parser.parse(source, {});
  if (tokens.some(({ level }) => level >= parser.options.maxNesting - 1)) {
    return [{ html: "<pre></pre>", codes: [{ info: "", text: source }] }]; // the parser drops what is deeper
  }
  const blocks = [];
  let start = 0;
  tokens.forEach(({ level, nesting }, index) => {
    if (level > 0 || nesting > 0) return;
    const codes = [];
    const html = parser.renderer.render(tokens.slice(start, index + 1), parser.options, { codes });
    blocks.push({ html, codes });
    start = index + 1;
  });
  return blocks;
}

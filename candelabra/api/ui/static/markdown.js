// Markdown into the document. HTML in the source stays text, an image becomes a link, and all that
// the parser and the highlighter make passes the sanitiser.

import { copyButton, element, setChildren } from "./dom.js";
import { LINK_SCHEMES, parseBlocks } from "./markdown/parser.js";
import purify from "./vendor/dompurify.js";

const ALLOWED = {
  ALLOWED_TAGS: `a blockquote br code em h1 h2 h3 h4 h5 h6 hr input li ol p pre s span strong
    table tbody td th thead tr ul`.split(/\s+/),
  ALLOWED_ATTR: ["align", "checked", "class", "disabled", "href", "start", "title", "type"],
  ADD_URI_SAFE_ATTR: ["align", "start", "type"],
  ALLOWED_URI_REGEXP: LINK_SCHEMES,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};
const MAX_HIGHLIGHTED = 30_000; // characters; a growing block is highlighted anew for every frame

// The large libraries load when first needed. Until then, or if that fails, the source is shown.
const loaded = {};
const load = (name) => (loaded[name] ??= import(`./vendor/${name}.js`).catch(() => null));

async function highlight(code, language) {
  const highlighter = (await load("highlight"))?.default;
  if (!highlighter?.getLanguage(language) || code.textContent.length > MAX_HIGHLIGHTED) return;
  code.replaceChildren(purify.sanitize(highlighter.highlight(code.textContent, { language }).value, ALLOWED));
}

// KaTeX would drop the arguments of a command that it does not trust, such as \href.
function refuseCommand({ command }) {
  throw new Error(`${command} is not allowed`);
}

async function typeset(node) {
  const katex = await load("katex");
  const source = node.textContent;
  const delimiter = /^\$(?!\$)/.test(source) ? 1 : 2;
  // To TeX, % begins a comment. A model means per cent.
  const tex = source
    .slice(delimiter, -delimiter)
    .replace(/\\[^]|%/g, (sign) => (sign === "%" ? "\\%" : sign));
  const displayMode = node.classList.contains("display");
  try {
    katex.render(tex.trim(), node, { displayMode, strict: false, maxSize: 20, trust: refuseCommand });
  } catch {
    node.replaceChildren(element("code", {}, source));
  }
}

export function codeBlock(text, language, label = language) {
  const code = element("code", {}, text);
  if (language) highlight(code, language);
  const header = element(
    "div.code-header",
    {},
    element("span", {}, label),
    copyButton("Copy code", () => text),
  );
  return element("div.code", {}, header, element("pre", { tabindex: 0 }, code));
}

// Puts the markers and check boxes of a list into each item's first line, with room for the longest.
function placeMarkers(list) {
  let longest = 0;
  for (const item of list.children) {
    const markers = [...item.querySelectorAll(":scope > :is(.marker, input)")];
    const first = [...item.childNodes].find((node) => !markers.includes(node) && node.textContent.trim());
    if (/^(P|H\d)$/.test(first?.nodeName)) first.prepend(...markers);
    longest = Math.max(longest, markers[0]?.textContent.length ?? 0);
    item.classList.toggle("marked", markers.length > 0);
  }
  list.style.setProperty("--marker-length", longest);
}

function block({ html, codes }) {
  const node = element("div.block", { dir: "auto" }, purify.sanitize(html, ALLOWED));
  node.querySelectorAll("pre").forEach((pre, index) => {
    const { text, info } = codes[index];
    pre.replaceWith(codeBlock(text, info.split(/\s/)[0], info));
  });
  node.querySelectorAll("ol, ul").forEach(placeMarkers);
  for (const link of node.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noreferrer" });
    if (!link.textContent.trim()) link.textContent = link.href;
  }
  for (const table of node.querySelectorAll("table")) {
    const frame = element("div.table");
    table.replaceWith(frame);
    frame.append(table);
  }
  for (const box of node.querySelectorAll("input")) box.ariaLabel = "Done";
  node.querySelectorAll("span.math").forEach(typeset);
  return node;
}

// Gives a function that shows a source in `node`. It rebuilds only the blocks that changed.
export function markdownIn(node) {
  let shown = "";
  let blocks = [];
  return (source) => {
    if (source === shown) return;
    shown = source;
    blocks = parseBlocks(source).map((parsed, i) => {
      const key = JSON.stringify(parsed);
      return blocks[i]?.key === key ? blocks[i] : { key, node: block(parsed) };
    });
    setChildren(
      node,
      blocks.map((one) => one.node),
    );
  };
}

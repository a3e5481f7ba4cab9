// Markdown into the document. HTML in the source stays text, an image becomes a link, and all that
// the parser and the highlighter make passes the sanitiser.

import { copyButton, element, setChildren } from "./dom.js";
import { LINK_SCHEMES, parseBlocks } from "./markdown/parser.js";
import { morph } from "./morph.js";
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
const loads = {};
const libraries = {};
const waiting = new Set(); // views that were drawn without one

function library(name, redraw) {
  loads[name] ??= import(`./vendor/${name}.js`)
    .catch(() => null)
    .then((module) => {
      libraries[name] = module;
      const views = [...waiting];
      waiting.clear();
      for (const draw of views) draw();
    });
  if (!(name in libraries)) waiting.add(redraw);
  return libraries[name];
}

// Once this resolves, what is on show has its final form.
export const librariesLoaded = () => Promise.all(Object.values(loads));

// A `node`, and `show`, which makes it like `build(value, redraw)` without replacing what stays the same.
function growingView(build) {
  let shown, key;
  const node = element("div");
  const draw = () => morph(node, build(shown, draw));
  function show(value) {
    const next = JSON.stringify(value);
    if (next === key) return;
    [shown, key] = [value, next];
    draw();
  }
  return { node, show };
}

function highlighted(text, language, redraw) {
  const highlighter = language && library("highlight", redraw)?.default;
  if (!highlighter || !highlighter.getLanguage(language) || text.length > MAX_HIGHLIGHTED) return text;
  return purify.sanitize(highlighter.highlight(text, { language }).value, ALLOWED);
}

// KaTeX would drop the arguments of a command that it does not trust, such as \href.
function refuseCommand({ command }) {
  throw new Error(`${command} is not allowed`);
}

function typeset(node, katex) {
  if (katex === undefined) return; // it is still loading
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

function codeBlock({ text, language, label, icon }, redraw) {
  // The button outlives this state of a growing block, so it asks the block for the text.
  const copy = copyButton("Copy code", () => copy.closest(".code").dataset.source);
  const header = element("div.code-header", {}, element("span", { "data-icon": icon }, label), copy);
  const code = element("code", {}, highlighted(text, language, redraw));
  return element("div.code", { "data-source": text }, header, element("pre", { tabindex: 0 }, code));
}

// Its `show` takes a `text` and a `label`, and perhaps a `language` and an `icon`.
export const codeView = () => growingView(codeBlock);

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

function block({ html, codes }, redraw) {
  const node = element("div.block", { dir: "auto" }, purify.sanitize(html, ALLOWED));
  node.querySelectorAll("pre").forEach((pre, index) => {
    const { text, info } = codes[index];
    pre.replaceWith(codeBlock({ text, language: info.split(/\s/)[0], label: info }, redraw));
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
  for (const formula of node.querySelectorAll("span.math")) typeset(formula, library("katex", redraw));
  return node;
}

// Gives a function that shows a source in `node`. It redraws only the blocks that changed.
export function markdownIn(node) {
  let shown = "";
  let views = [];
  return (source) => {
    if (source === shown) return;
    shown = source;
    const blocks = parseBlocks(source);
    views = blocks.map((_, index) => views[index] ?? growingView(block));
    blocks.forEach((parsed, index) => views[index].show(parsed));
    setChildren(
      node,
      views.map((view) => view.node),
    );
  };
}

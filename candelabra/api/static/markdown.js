// Markdown into the document. HTML in the source stays text, an image becomes a link, and all that
// the parser and the highlighter make passes the sanitiser.

import { copyButton, element, setChildren } from "./dom.js";
import purify from "./vendor/dompurify.js";
import { Marked } from "./vendor/marked.js";

const ALLOWED = {
  ALLOWED_TAGS: `a blockquote br code del em h1 h2 h3 h4 h5 h6 hr input li ol p pre span strong
    table tbody td th thead tr ul`.split(/\s+/),
  ALLOWED_ATTR: ["align", "checked", "class", "disabled", "href", "start", "title", "type"],
  ADD_URI_SAFE_ATTR: ["align", "start", "type"],
  ALLOWED_URI_REGEXP: /^(https?|mailto):/i,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};
const MAX_HIGHLIGHTED = 30_000; // characters; a growing block is highlighted anew for every frame

const escape = (text) => text.replace(/[&<>"]/g, (sign) => `&#${sign.charCodeAt(0)};`);

// A piece of syntax that begins where `opening` is found, and is what `pattern` matches there.
function syntax(name, level, opening, pattern, html) {
  return {
    name,
    level,
    start: (source) => (opening ? source.match(opening)?.index : undefined),
    tokenizer(source) {
      const [raw, ...groups] = source.match(pattern) ?? [];
      return raw && { type: name, raw, text: groups.find(Boolean) };
    },
    renderer: ({ text }) => html(text),
  };
}

const math = (kind) => (tex) => `<span class="math ${kind}">${escape(tex)}</span>`;
const DISPLAY = String.raw`\$\$((?:(?!\$\$|\n\n)[^])+)\$\$|\\\[((?:(?!\\\]|\n\n)[^])+)\\\]`;
// As in Pandoc, "$5 and $6" is no formula: a dollar sign must touch the formula, and no digit may follow.
const INLINE = /^\$([^\s$`](?:[^$`\n]*[^\s$`\\])?)\$(?!\d)|^\\\((.+?)\\\)/;

const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} },
  renderer: {
    image: ({ href, text }) => `<a href="${escape(href)}">Image: ${escape(text || href)}</a>`,
  },
  extensions: [
    syntax("formula", "block", null, RegExp(`^ {0,3}(?:${DISPLAY}) *(?:\n|$)`), math("display")),
    syntax("display", "inline", /\$\$|\\\[/, RegExp(`^(?:${DISPLAY})`), math("display")),
    syntax("math", "inline", /\$|\\\(/, INLINE, math("inline")),
    syntax("break", "inline", /<br/i, /^<br ?\/?>/i, () => "<br>"), // a table's cell has no other
  ],
});

// The large libraries load when first needed. Until then, or if that fails, the source is shown.
const loaded = {};
const load = (name) => (loaded[name] ??= import(`./vendor/${name}.js`).catch(() => null));

async function highlight(code, language) {
  const highlighter = (await load("highlight"))?.default;
  if (!highlighter?.getLanguage(language) || code.textContent.length > MAX_HIGHLIGHTED) return;
  code.replaceChildren(purify.sanitize(highlighter.highlight(code.textContent, { language }).value, ALLOWED));
}

async function typeset(node) {
  const katex = await load("katex");
  const tex = node.textContent;
  try {
    katex.render(tex, node, { displayMode: node.classList.contains("display"), strict: false, maxSize: 20 });
  } catch {
    node.replaceChildren(element("code", {}, tex));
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

function block(html) {
  const node = element("div.block", { dir: "auto" }, purify.sanitize(html, ALLOWED));
  for (const code of node.querySelectorAll("pre > code")) {
    const language = code.className.replace(/^language-/, "");
    code.parentNode.replaceWith(codeBlock(code.textContent.replace(/\n$/, ""), language));
  }
  for (const link of node.querySelectorAll("a[href]"))
    Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const table of node.querySelectorAll("table")) {
    const frame = element("div.table");
    table.replaceWith(frame);
    frame.append(table);
  }
  for (const box of node.querySelectorAll("input")) box.ariaLabel = "Done";
  node.querySelectorAll("span.math").forEach(typeset);
  return node;
}

function htmlBlocks(source) {
  try {
    return marked
      .lexer(source)
      .map((token) => marked.parser([token]))
      .filter(Boolean);
  } catch {
    return [`<p>${escape(source)}</p>`]; // nested beyond the stack's depth
  }
}

// Gives a function that shows a source in `node`. It rebuilds only the blocks that changed.
export function markdownIn(node) {
  let shown = "";
  let blocks = [];
  return (source) => {
    if (source === shown) return;
    shown = source;
    blocks = htmlBlocks(source).map((html, i) =>
      blocks[i]?.html === html ? blocks[i] : { html, node: block(html) },
    );
    setChildren(
      node,
      blocks.map((one) => one.node),
    );
  };
}

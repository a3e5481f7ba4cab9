// Write the chat page's libraries into static/vendor, which is committed so that users need no Node.

import { buildSync } from "esbuild";
import { copyFileSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";

const OUT = "../candelabra/api/ui/static/vendor";
const MODULES = {
  dompurify: `export { default } from "dompurify";`,
  "eventsource-parser": `export { createParser } from "eventsource-parser";`,
  highlight: `export { default } from "highlight.js/lib/common";`,
  idb: `export { openDB } from "idb";`,
  katex: `export { render } from "katex";`,
  "markdown-it": `export { default } from "markdown-it";`,
  morphdom: `export { default } from "morphdom";`,
  uplot: `export { default } from "uplot";`,
  valibot: `export { array, getDotPath, looseObject, maxValue, minValue, nonEmpty, nullish, number, picklist,
    pipe, regex, safeParse, string } from "valibot";`,
};
const ICONS = `activity arrow-down arrow-up check chevron-left chevron-right copy download file-text lightbulb
  panel-left paperclip pencil refresh-cw search sliders-horizontal square square-pen trash-2 upload wrench x
  zoom-in zoom-out`;

const read = (path) => readFileSync(`node_modules/${path}`, "utf8");

function iconRule(name) {
  const svg = read(`lucide-static/icons/${name}.svg`).replace(/<!--.*?-->|class=".*?"/g, "");
  const line = svg.trim().replace(/\s+/g, " ").replaceAll('"', "'");
  return `[data-icon="${name}"]{--icon:url("data:image/svg+xml,${line}")}`;
}

rmSync(OUT, { recursive: true, force: true });
mkdirSync(`${OUT}/fonts`, { recursive: true });

// The libraries' own dependencies are bundled with them, so their licences are needed too.
const packages = new Set(Object.keys(JSON.parse(readFileSync("package.json", "utf8")).dependencies));
for (const [name, contents] of Object.entries(MODULES)) {
  const stdin = { contents, resolveDir: "." };
  const options = { bundle: true, minify: true, format: "esm", metafile: true };
  const { metafile } = buildSync({ stdin, outfile: `${OUT}/${name}.js`, ...options });
  for (const path of Object.keys(metafile.inputs)) {
    if (path.startsWith("node_modules/")) packages.add(path.split("/")[1]);
  }
}

// Every browser that runs the page reads WOFF2, so KaTeX's other font files stay behind.
const katex = read("katex/dist/katex.min.css").replace(/,url\([^)]*\.(woff|ttf)\) format\("\w+"\)/g, "");
const styles = [katex, read("uplot/dist/uPlot.min.css"), ...ICONS.split(/\s+/).map(iconRule)];
writeFileSync(`${OUT}/styles.css`, `${styles.join("\n")}\n`);
for (const [font] of katex.matchAll(/fonts\/[\w-]+\.woff2/g)) {
  copyFileSync(`node_modules/katex/dist/${font}`, `${OUT}/${font}`);
}

const licences = [...packages].map((name) => {
  const { version } = JSON.parse(read(`${name}/package.json`));
  const file = readdirSync(`node_modules/${name}`).find((file) => /^licen[cs]e\b/i.test(file));
  return `======== ${name} ${version}\n\n${read(`${name}/${file}`).trim()}\n`;
});
const fonts = `======== fonts/KaTeX_*

Copyright (c) 2009-2010 Design Science, Inc. and 2014-2018 Khan Academy. Under the SIL Open Font License,
Version 1.1 (https://openfontlicense.org); each file holds its own notice.
`;
writeFileSync(`${OUT}/LICENSES.txt`, [...licences, fonts].join("\n"));

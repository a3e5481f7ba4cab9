// Tables that drop no cell. GitHub's rule cuts a cell at a | in code or in a formula, and drops the cells
// beyond the header's.

import { isIndentedCode, lineText, pushTextBlock } from "./lines.js";
import { formulaAt, opaqueLength } from "./math.js";

const DELIMITER = /^:?-+:?$/;
const escapeLength = (text, index) => (text[index] === "\\" ? 2 : 1);

// Cuts a row at each |, except inside the pieces that `pieceLength` measures.
function split(row, pieceLength) {
  const cells = [""];
  for (let index = 0; index < row.length;) {
    const piece = row.slice(index, index + pieceLength(row, index));
    if (piece === "|") cells.push("");
    else cells[cells.length - 1] += formulaAt(row, index) ? piece : piece.replaceAll("\\|", "|");
    index += piece.length;
  }
  if (!cells[0]) cells.shift();
  if (!cells.at(-1)?.trim()) cells.pop();
  return cells.map((cell) => cell.trim());
}

// A stray ` or $ in each of two cells looks like one span. The number of columns tells which is meant.
function cellsOf(row, columns) {
  const [careful, plain] = [split(row, opaqueLength), split(row, escapeLength)];
  return careful.length !== columns && plain.length === columns ? plain : careful;
}

function alignment(delimiter = "") {
  if (delimiter.endsWith(":")) return delimiter.startsWith(":") ? "center" : "right";
  return delimiter.startsWith(":") ? "left" : null;
}

function pushRows(state, section, tag, rows, alignments) {
  state.push(`${section}_open`, section, 1);
  for (const cells of rows) {
    state.push("tr_open", "tr", 1);
    alignments.forEach((align, column) => {
      const cell = pushTextBlock(state, tag, tag, cells[column] ?? "");
      if (align) cell.attrSet("align", align);
    });
    state.push("tr_close", "tr", -1);
  }
  state.push(`${section}_close`, section, -1);
}

function table(state, start, end, silent) {
  const isRow = (line) =>
    line < end &&
    state.sCount[line] >= state.blkIndent &&
    !isIndentedCode(state, line) &&
    lineText(state, line).includes("|");
  if (!isRow(start) || !isRow(start + 1)) return false;
  const delimiters = split(lineText(state, start + 1), escapeLength);
  if (!delimiters.length || !delimiters.every((cell) => DELIMITER.test(cell))) return false;
  const header = cellsOf(lineText(state, start), delimiters.length);
  if (header.length !== delimiters.length) return false;
  if (silent) return true;

  const otherBlocks = state.md.block.ruler.getRules("blockquote");
  const rows = [];
  let line = start + 2;
  for (; isRow(line) && !otherBlocks.some((begins) => begins(state, line, end, true)); line += 1) {
    rows.push(cellsOf(lineText(state, line), header.length));
  }
  const length = Math.max(header.length, ...rows.map((cells) => cells.length));
  const alignments = Array.from({ length }, (_, column) => alignment(delimiters[column]));
  state.push("table_open", "table", 1);
  pushRows(state, "thead", "th", [header], alignments);
  pushRows(state, "tbody", "td", rows, alignments);
  state.push("table_close", "table", -1);
  state.line = line;
  return true;
}

export const tables = (parser) => parser.block.ruler.at("table", table, { alt: ["paragraph"] });

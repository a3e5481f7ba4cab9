// Parse JSON that is longer than a string may be, which is 512 MiB in Chromium.

// Each array or object that lies `depth` levels deep is cut out and parsed alone, and [its number] takes its
// place in the rest. So JSON.parse still judges every character, and no string is longer than one such piece.
export async function parseInPieces(chunks, depth) {
  const pieces = [];
  let [outline, piece] = ["", ""];
  let level = 0;
  let inString = false;
  let escaped = -1; // the index of the character after a backslash
  for await (const chunk of chunks) {
    let start = 0;
    for (const { 0: sign, index } of chunk.matchAll(/["\\[\]{}]/g)) {
      if (index === escaped) continue;
      if (sign === "\\") escaped = index + 1;
      else if (sign === '"') inString = !inString;
      else if (inString) continue;
      else if (sign === "[" || sign === "{") {
        if (level++ !== depth) continue;
        outline += `${chunk.slice(start, index)}[${pieces.length}]`;
        start = index;
      } else if (--level === depth) {
        pieces.push(JSON.parse(piece + chunk.slice(start, index + 1)));
        piece = "";
        start = index + 1;
      }
    }
    if (level > depth) piece += chunk.slice(start);
    else outline += chunk.slice(start);
    escaped -= chunk.length;
  }
  return withPieces(JSON.parse(outline), depth, pieces);
}

function withPieces(value, depth, pieces) {
  if (value === null || typeof value !== "object") return value;
  if (depth === 0) return pieces[value[0]];
  for (const key of Object.keys(value)) value[key] = withPieces(value[key], depth - 1, pieces);
  return value;
}

// A file's bytes as text.

// Gives the text piece by piece, without a byte order mark. Throws a TypeError if it is not in UTF-8, or in
// UTF-16 with such a mark, which is what Windows' editors and shells save.
export async function* textPieces(file, pieceBytes = 2 ** 22) {
  const mark = new Uint8Array(await file.slice(0, 2).arrayBuffer()).join();
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[mark] ?? "utf-8";
  const decoder = new TextDecoder(encoding, { fatal: true });
  for (let start = 0; start < file.size; start += pieceBytes) {
    const end = start + pieceBytes;
    yield decoder.decode(await file.slice(start, end).arrayBuffer(), { stream: end < file.size });
  }
}

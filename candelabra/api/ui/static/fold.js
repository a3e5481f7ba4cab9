// Text as a search compares it: without case, accents or ligatures, so that `creme` finds `Crème`.

// Accents, and the vowel points of Hebrew and Arabic. The marks of other scripts tell words apart.
const MARKS = /[\u0300-\u036f\u05b0-\u05bd\u05c1\u05c2\u064b-\u0652]/g;
// Signs that Unicode does not take apart, but that people type without their stroke or curl.
const PLAIN = { ø: "o", ł: "l", đ: "d", æ: "ae", œ: "oe", ς: "σ", "’": "'", "‘": "'", "“": '"', "”": '"' };
const NOT_PLAIN = RegExp(`[${Object.keys(PLAIN).join("")}]`, "g");

// Upper case comes first, because it turns ß into SS and ı into I.
export const fold = (text) =>
  text
    .normalize("NFKD")
    .toUpperCase()
    .toLowerCase()
    .replace(MARKS, "")
    .replace(NOT_PLAIN, (sign) => PLAIN[sign]);

export const wordsOf = (query) => fold(query).split(/\s+/).filter(Boolean);

// For rising indexes into fold(text), gives those into `text`. Folding changes lengths.
export function unfold(text, indexes) {
  let [at, foldedAt] = [0, 0];
  return indexes.map((index) => {
    for (const stride of [/[^]{256}/uy, /[^]/uy]) {
      for (;;) {
        stride.lastIndex = at;
        const [piece] = stride.exec(text) ?? [];
        const length = piece && fold(piece).length;
        if (!piece || foldedAt + length > index) break;
        at += piece.length;
        foldedAt += length;
      }
    }
    return at;
  });
}

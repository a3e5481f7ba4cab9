// A text file as an attachment, { name, text }, and as the model reads it.

import { textPieces } from "./decode.js";

const MAX_MIB = 4; // about a million tokens
const BINARY = /\0|^%PDF-/; // a PDF can be all in ASCII, and still holds no text to read
const NOT_TEXT = "is neither an image nor text in UTF-8 or UTF-16. If it is text, save it as UTF-8.";

// An error's message goes on from the file's name.
export async function readTextFile(file) {
  let text = "";
  try {
    // Only the first piece, which is enough to tell a file that is too large from one that is not text.
    text = (await textPieces(file, MAX_MIB * 2 ** 20).next()).value ?? "";
  } catch (error) {
    throw error instanceof TypeError ? new Error(NOT_TEXT) : error;
  }
  if (BINARY.test(text)) throw new Error(NOT_TEXT);
  if (file.size > MAX_MIB * 2 ** 20) throw new Error(`is over ${MAX_MIB} MiB. Attach the part that matters.`);
  if (!text.trim()) throw new Error("is empty.");
  return { name: file.name, text: text.replace(/\r\n?/g, "\n") }; // as if it were pasted into the box
}

export function lineCount({ text }) {
  return text.split("\n").length - (text.endsWith("\n") ? 1 : 0);
}

// In a Markdown fence that nothing in the file can close.
export function forPrompt({ name, text }) {
  let fence = "```";
  for (const [run] of text.matchAll(/`{3,}/g)) if (run.length >= fence.length) fence = `${run}\``;
  return `File: ${name}\n${fence}\n${text}${text.endsWith("\n") ? "" : "\n"}${fence}`;
}

// What goes with a message. An attachment is an image, as its data URL, or a text file, as { name, text }.

import { element, iconButton } from "./dom.js";
import { readImage } from "./images.js";
import { lineCount, readTextFile } from "./text-files.js";
import { count } from "./units.js";
import { viewImage, viewText } from "./viewer.js";

const MAX_MIB = 100; // to find out whether a file is an image, the browser reads all of it

const isImage = (attachment) => typeof attachment === "string";

// A file is taken for what its bytes are. An error's message goes on from the file's name.
export async function readAttachment(file) {
  if (file.size > MAX_MIB * 2 ** 20) throw new Error(`is over ${MAX_MIB} MiB, too large to attach.`);
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    throw new Error("cannot be read. If it is a folder, attach the files in it.");
  }
  const image = await readImage(file);
  if (image) return image;
  // It was meant as a picture, even if it holds the text of a failed download. An SVG is source code.
  if (/^image\/(?!svg)/.test(file.type)) throw new Error("is not an image that this browser can read.");
  return readTextFile(file);
}

export const attachmentsOf = ({ images, text_files }) => [...(images ?? []), ...(text_files ?? [])];

// A message's fields for these attachments.
export function attachmentFields(attachments) {
  return { ...Object.groupBy(attachments, (one) => (isImage(one) ? "images" : "text_files")) };
}

// A button that shows a little of the attachment, and opens all of it.
export function attachmentView(attachment) {
  if (isImage(attachment)) {
    const image = element("img", { src: attachment, alt: "Attached image" });
    return element("button.thumbnail", { type: "button", onclick: () => viewImage(attachment) }, image);
  }
  const { name } = attachment;
  return element(
    "button.text-file",
    { type: "button", "data-icon": "file-text", title: name, onclick: () => viewText(attachment) },
    element("span", { dir: "auto" }, name),
    element("small", {}, count(lineCount(attachment), "line")),
  );
}

// Shows the array `attachments` in `strip`, each with a button that takes it out of the array.
export function showRemovable(strip, attachments, removed) {
  const item = (attachment, index) => {
    const remove = () => {
      attachments.splice(index, 1);
      showRemovable(strip, attachments, removed);
      removed();
    };
    const label = `Remove ${isImage(attachment) ? "image" : attachment.name}`;
    return element("span.attachment", {}, attachmentView(attachment), iconButton("x", label, remove));
  };
  strip.replaceChildren(...attachments.map(item));
}

// Image files as data URLs, and their thumbnails.

import { element, find, iconButton } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// Every turn sends all of a conversation's images again, in a body of at most 32 MiB.
const MAX_PIXELS = 2048 * 2048;
const MAX_BYTES = 3 * 2 ** 20;

export async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (bitmap.width * bitmap.height)));
  if (scale === 1 && file.size <= MAX_BYTES && TYPES.includes(file.type)) return dataUrl(file);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.floor(side * scale)));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), {
    fillStyle: "white",
    imageSmoothingQuality: "high",
  });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

export function thumbnail(src) {
  const enlarge = () => {
    find("#viewer img").src = src;
    find("#viewer").showModal();
  };
  return element(
    "button.thumbnail",
    { type: "button", onclick: enlarge },
    element("img", { src, alt: "Attached image" }),
  );
}

// Shows the array `images` in `strip`, each with a button that takes it out of the array.
export function showRemovable(strip, images, removed) {
  const item = (src, index) => {
    const remove = () => {
      images.splice(index, 1);
      showRemovable(strip, images, removed);
      removed();
    };
    return element("span.attachment", {}, thumbnail(src), iconButton("x", "Remove image", remove));
  };
  strip.replaceChildren(...images.map(item));
}

find("#viewer").addEventListener("click", () => find("#viewer").close());

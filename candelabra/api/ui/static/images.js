// Image files as data URLs.

import { element } from "./dom.js";

// The formats that the server reads, by their first bytes. A file's name, and so its `type`, can be wrong.
const SIGNATURES = {
  "image/png": /^\x89PNG/,
  "image/jpeg": /^\xff\xd8\xff/,
  "image/webp": /^RIFF[^]{4}WEBP/,
  "image/gif": /^GIF8/,
};
// Every turn sends all of a conversation's images again, in a body of limited size.
const MAX_PIXELS = 2048 * 2048;
const MAX_BYTES = 3 * 2 ** 20;

async function typeOf(blob) {
  const start = String.fromCharCode(...new Uint8Array(await blob.slice(0, 12).arrayBuffer()));
  return Object.keys(SIGNATURES).find((type) => SIGNATURES[type].test(start));
}

// Null if the browser finds no image in the file.
export async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) return null;
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (bitmap.width * bitmap.height)));
  const type = await typeOf(file);
  if (scale === 1 && file.size <= MAX_BYTES && type) return dataUrl(new Blob([file], { type }));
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

const intact = new WeakMap(); // message → what `intactImages` gave

async function isIntact(url) {
  try {
    const text = atob(url.slice(url.indexOf(",") + 1));
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index += 1) bytes[index] = text.charCodeAt(index);
    const blob = new Blob([bytes]);
    (await createImageBitmap(blob)).close();
    return Boolean(await typeOf(blob)); // a browser reads more formats than the server does
  } catch {
    return false;
  }
}

// The message's images without the damaged ones, which an import can bring. Every turn sends all of a chat's
// images, so the server would refuse the chat for good.
export function intactImages(message) {
  const check = async (urls) => {
    const verdicts = await Promise.all(urls.map(isIntact));
    return urls.filter((_, index) => verdicts[index]);
  };
  if (!intact.has(message)) intact.set(message, check(message.images ?? []));
  return intact.get(message);
}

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
  if (scale === 1 && file.size <= MAX_BYTES && TYPES.includes(file.type)) {
    const url = await dataUrl(file);
    if (await isIntact(url)) return url;
  }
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

const SIGNATURE = /^(\x89PNG|\xff\xd8\xff|GIF8|RIFF[^]{4}WEBP)/;
const intact = new WeakMap(); // message → what `intactImages` gave

async function isIntact(url) {
  try {
    const text = atob(url.slice(url.indexOf(",") + 1));
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index += 1) bytes[index] = text.charCodeAt(index);
    (await createImageBitmap(new Blob([bytes]))).close();
    return SIGNATURE.test(text); // a browser reads more formats than the server does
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

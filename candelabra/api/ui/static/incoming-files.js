// The three ways in which files reach the page: picked, pasted and dropped.

import { attach } from "./composer.js";
import { find } from "./dom.js";
import { isExport } from "./format.js";
import { importChats } from "./transfer.js";

// A dropped export is imported. To show one to the model instead, pick it.
async function takeDropped(files) {
  const verdicts = await Promise.all(files.map(isExport));
  const others = files.filter((_, index) => !verdicts[index]);
  if (others.length) attach(others);
  importChats(files.filter((_, index) => verdicts[index]));
}

find("#attach").addEventListener("click", () => find("#attach-file").click());
find("#attach-file").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = "";
});

find("#draft").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside it.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});

for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser leaves the page to show the file
    find("#composer").classList.toggle("dropping", type === "dragover");
    if (type === "drop") takeDropped([...event.dataTransfer.files]);
  });
}

// The dialog of the settings. A valid value holds as soon as it is typed, and an invalid one never does.

import { find, notify } from "./dom.js";
import { changeSetting, NUMBERS, parseSetting, setting } from "./settings.js";

const dialog = find("#settings");
const fields = [...dialog.querySelectorAll("[name]")];
const fallbacks = new Map(); // field → the setting that holds while its text is invalid

// What the dialog calls the setting with this name.
export function labelOf(name) {
  const [label] = fields.find((field) => field.name === name).labels;
  return (find("span", label) ?? label).firstChild.textContent.trim();
}

// Marks the field as valid or not, and gives the text to keep for it.
function check(field) {
  try {
    const value = parseSetting(field.name, field.value);
    field.setCustomValidity("");
    return field.name in NUMBERS ? String(value ?? "") : field.value;
  } catch (error) {
    field.setCustomValidity(error.message);
    return fallbacks.get(field); // not the last valid text, which for 1000 would be 100
  }
}

function fill(field) {
  field.value = setting(field.name);
  fallbacks.set(field, field.value);
  check(field);
}

for (const field of fields) field.addEventListener("input", () => changeSetting(field.name, check(field)));

find("#open-settings").addEventListener("click", () => {
  fields.forEach(fill);
  dialog.showModal();
});
find("#reset-sampling").addEventListener("click", () => {
  for (const field of fields.filter(({ name }) => name in NUMBERS)) {
    changeSetting(field.name, "");
    fill(field);
  }
});
dialog.addEventListener("cancel", () => {
  const refused = fields.filter((field) => !field.validity.valid);
  const notes = refused.map((field) => `${labelOf(field.name)} was not changed. ${field.validationMessage}`);
  if (notes.length) notify(notes.join(" "), true);
});

// The settings, kept as they were typed, and their dialog.

import { find } from "./dom.js";

const PREFIX = "candelabra.1.";
const form = find("#settings form");
const unsaved = new Map(); // what the browser refused to keep holds until the page closes

export const settingEvents = new EventTarget();

export function setting(name) {
  try {
    return unsaved.get(name) ?? localStorage.getItem(PREFIX + name) ?? "";
  } catch {
    return "";
  }
}

export function changeSetting(name, value) {
  try {
    localStorage.setItem(PREFIX + name, value);
    unsaved.delete(name);
  } catch {
    unsaved.set(name, value);
  }
  announce();
}

function announce() {
  document.documentElement.dataset.theme = setting("theme");
  find("#thinking").value = setting("thinking");
  settingEvents.dispatchEvent(new Event("change"));
}

function parseTools(text) {
  if (!text.trim()) return undefined;
  try {
    return [JSON.parse(text)].flat();
  } catch (error) {
    throw new Error(`The tools in the settings are not valid JSON: ${error.message}`);
  }
}

// The fields of a chat request. What is left blank is left to the server.
export function requestFields() {
  const fields = { tools: parseTools(setting("tools")) };
  for (const { name } of form.querySelectorAll("[type=number]")) {
    if (setting(name)) fields[name] = Number(setting(name));
  }
  if (setting("thinking")) fields.chat_template_kwargs = { enable_thinking: setting("thinking") === "on" };
  return fields;
}

function checkTools() {
  const { tools } = form.elements;
  try {
    parseTools(tools.value);
    tools.setCustomValidity("");
  } catch (error) {
    tools.setCustomValidity(error.message);
  }
}

function fill() {
  for (const field of form.querySelectorAll("[name]")) field.value = setting(field.name);
  checkTools();
}

find("#open-settings").addEventListener("click", () => {
  fill();
  find("#settings").showModal();
});
find("#reset-sampling").addEventListener("click", () => {
  for (const { name } of form.querySelectorAll("[type=number]")) changeSetting(name, "");
  fill();
});
form.addEventListener("input", ({ target }) => {
  changeSetting(target.name, target.value);
  checkTools();
});
find("#thinking").addEventListener("change", ({ target }) => changeSetting("thinking", target.value));
addEventListener("storage", announce); // from another tab
announce();

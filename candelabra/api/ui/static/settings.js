// The settings, and the fields of a request that they make.

import { find } from "./dom.js";

const PREFIX = "candelabra.1.";
const unsaved = new Map(); // what the browser refused to keep holds until the page closes

// The ranges are the server's.
export const NUMBERS = {
  temperature: { min: 0, max: 100 },
  top_p: { min: 0, max: 1 },
  top_k: { min: -1, whole: true },
  min_p: { min: 0, max: 1 },
  seed: { min: -1, whole: true },
  max_tokens: { min: 1, whole: true },
  presence_penalty: { min: -2, max: 2 },
  frequency_penalty: { min: -2, max: 2 },
  repetition_penalty: { min: 0.01, max: 100 },
  thinking_token_budget: { min: 0, whole: true },
};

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

// A comma is a decimal point. In a whole number, 1,000 or 1.000 could mean 1 or 1000, so it is refused.
function parseNumber(text, { min, max = Number.MAX_SAFE_INTEGER, whole }) {
  const form = whole ? /^[-+]?\d+(\.0)?(e\+?\d+)?$/i : /^[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?$/i;
  const number = form.test(text) ? Number(text.replace(",", ".")) : NaN;
  if (number >= min && number <= max) return number;
  throw new Error(
    whole ? `It must be a whole number from ${min} up, in digits only.` : `It must be from ${min} to ${max}.`,
  );
}

function parseTools(text) {
  let tools;
  try {
    tools = [JSON.parse(text)].flat();
  } catch (error) {
    throw new Error(`It is not valid JSON: ${error.message}`);
  }
  if (tools.every((tool) => typeof tool?.function?.name === "string")) return tools;
  throw new Error('Each tool must have the form {"type": "function", "function": {"name": "…"}}.');
}

// The value that `text` stands for in the setting `name`; undefined if it is blank. Throws what is wrong.
export function parseSetting(name, text) {
  if (!text.trim()) return undefined;
  if (name in NUMBERS) return parseNumber(text.trim(), NUMBERS[name]);
  return name === "tools" ? parseTools(text) : text;
}

// The fields of a chat request. What is left blank is left to the server.
export function requestFields() {
  const fields = {};
  for (const name of ["tools", ...Object.keys(NUMBERS)]) {
    try {
      fields[name] = parseSetting(name, setting(name));
    } catch (error) {
      throw new Error(`Change ${name} in Settings. ${error.message}`); // an earlier release kept any value
    }
  }
  if (setting("thinking")) fields.chat_template_kwargs = { enable_thinking: setting("thinking") === "on" };
  return fields;
}

find("#thinking").addEventListener("change", ({ target }) => changeSetting("thinking", target.value));
addEventListener("storage", announce); // from another tab
announce();

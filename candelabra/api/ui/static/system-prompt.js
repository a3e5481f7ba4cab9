// A chat takes the system prompt of the settings at its first reply, and from then on has its own.

import { find } from "./dom.js";
import { save } from "./library.js";
import { setting } from "./settings.js";

const field = find("#own-prompt textarea");

export const systemPrompt = (conversation) => conversation.system ?? setting("system");

// Lets the settings' dialog edit the prompt of the conversation that `shown` gives, if it gives one.
export function editSystemPromptOf(shown) {
  let conversation = null;
  function fill() {
    conversation = shown();
    find("#own-prompt").hidden = !conversation;
    field.value = conversation ? systemPrompt(conversation) : "";
  }
  // Before the dialog opens, so that focus goes to this field.
  find("#open-settings").addEventListener("click", fill, { capture: true });
  field.addEventListener("input", () => save(conversation, { system: field.value }));
}

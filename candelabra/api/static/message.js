// The view of one message: a node, and `update`, which brings it up to date.

import { callsView } from "./calls.js";
import { focusDraft } from "./composer.js";
import {
  copyButton,
  element,
  find,
  fitHeight,
  iconButton,
  setChildren,
  setText,
  submitOnEnter,
} from "./dom.js";
import { showRemovable, thumbnail } from "./images.js";
import { codeBlock, markdownIn } from "./markdown.js";
import { count, duration, percent, rate } from "./units.js";

const ENDINGS = {
  stopped: "Stopped.",
  length: "The reply reached its token limit, or the end of the model's context.",
  unknown: "Unfinished: its page was closed, or it is still being written in another tab.",
};

export function messageView(message, actions) {
  const view = { user: userView, assistant: replyView, tool: resultView }[message.role](message, actions);
  const versions = versionsView(message, actions);
  find(".actions", view.node).prepend(versions.node);
  let state;
  return {
    node: view.node,
    update(newState = state) {
      state = newState;
      versions.update(state.siblings);
      for (const button of view.node.querySelectorAll(".asks")) button.disabled = !state.canAsk;
      view.update?.(state);
    },
  };
}

function versionsView(message, { choose }) {
  let all = [];
  const step = (by, icon, label) =>
    iconButton(icon, label, () => {
      const { node } = choose(all.at((all.indexOf(message) + by) % all.length));
      find(`.versions [data-icon=${icon}]`, node).focus();
    });
  const place = element("span");
  const [back, on] = [step(-1, "chevron-left", "Previous version"), step(1, "chevron-right", "Next version")];
  const node = element("span.versions", {}, back, place, on);
  return {
    node,
    update(siblings) {
      all = siblings;
      node.hidden = all.length < 2;
      setText(place, `${all.indexOf(message) + 1}/${all.length}`);
    },
  };
}

function userView(message, { edit }) {
  const editButton = iconButton("pencil", "Edit", () => {
    const form = editor(message, edit, () => {
      node.replaceChildren(...parts);
      editButton.focus();
    });
    node.replaceChildren(form);
    fitHeight(find("textarea", form));
    find("textarea", form).focus();
  });
  editButton.classList.add("asks");
  const parts = [
    element("div.images", {}, ...(message.images ?? []).map(thumbnail)),
    element("div.bubble", { dir: "auto" }, message.content),
    element(
      "div.actions",
      {},
      copyButton("Copy message", () => message.content),
      editButton,
    ),
  ];
  const node = element("article.user", { "aria-label": "You" }, ...parts);
  return { node };
}

function editor(message, edit, close) {
  const images = [...(message.images ?? [])];
  const strip = element("div.attachments");
  const text = element("textarea", {
    "aria-label": "Edited text",
    rows: 1,
    dir: "auto",
    oninput: () => fitHeight(text),
  });
  text.value = message.content;
  showRemovable(strip, images, () => text.focus());
  submitOnEnter(text);
  async function onsubmit(event) {
    event.preventDefault();
    if ((text.value.trim() || images.length) && (await edit(message, text.value, images))) focusDraft();
  }
  function onkeydown(event) {
    if (event.key !== "Escape" || event.isComposing) return;
    event.preventDefault();
    close();
  }
  const cancel = element("button", { type: "button", onclick: close }, "Cancel");
  const buttons = element("div.buttons", {}, cancel, element("button.primary.asks", {}, "Resend"));
  return element("form.editor", { onsubmit, onkeydown }, strip, text, buttons);
}

function resultView({ content }) {
  return { node: element("article.tool", {}, codeBlock(content, "", "Tool result"), element("div.actions")) };
}

function reasoningView(message) {
  const [label, glimpse, body] = [element("span"), element("span.glimpse"), element("div.reasoning.prose")];
  const show = markdownIn(body);
  const showIfOpen = () => node.open && show(message.reasoning ?? "");
  const summary = element("summary", { "data-icon": "chevron-right" }, label, glimpse);
  const node = element("details", { ontoggle: showIfOpen }, summary, body);
  return {
    node,
    update({ live }) {
      const thinking = live && !message.content && !message.tool_calls;
      const seconds = message.stats?.reasoning_seconds;
      node.hidden = !message.reasoning;
      setText(label, thinking ? "Thinking…" : seconds ? `Thought for ${duration(seconds)}` : "Thought");
      setText(
        glimpse,
        thinking && message.reasoning ? message.reasoning.slice(-400).trim().split("\n").at(-1) : "",
      );
      showIfOpen();
    },
  };
}

function figures(stats) {
  const { tokens, decode_seconds, first_token_seconds, prompt_tokens, cached_tokens } = stats;
  const drafted = (stats.accepted_drafts ?? 0) + (stats.rejected_drafts ?? 0);
  return [
    tokens > 1 && decode_seconds && `${rate((tokens - 1) / decode_seconds)} tokens/s`,
    tokens && count(tokens, "token"),
    first_token_seconds != null && `first in ${duration(first_token_seconds)}`,
    prompt_tokens &&
      `${(cached_tokens ?? 0).toLocaleString("en")} of ${prompt_tokens.toLocaleString("en")} cached`,
    drafted && `${percent((stats.accepted_drafts ?? 0) / drafted)} drafts accepted`,
  ].filter(Boolean);
}

function replyView(message, { regenerate, answerCalls }) {
  const reasoning = reasoningView(message);
  const calls = callsView(message, answerCalls);
  const [content, note, stats] = [element("div.content.prose"), element("p.note"), element("ul.stats")];
  const show = markdownIn(content);
  const again = iconButton("refresh-cw", "Regenerate", async () => {
    if (await regenerate(message)) focusDraft();
  });
  again.classList.add("asks");
  const actions = element(
    "div.actions",
    {},
    copyButton("Copy reply", () => message.content),
    again,
  );
  const footer = element("footer", {}, actions, stats);
  const node = element(
    "article.assistant",
    { "aria-label": "Model" },
    reasoning.node,
    content,
    calls.node,
    note,
    footer,
  );
  return {
    node,
    update(state) {
      node.ariaBusy = String(state.live);
      reasoning.update(state);
      show(message.content);
      calls.update(state);
      note.classList.toggle("error", Boolean(message.error));
      setText(note, message.error ?? (state.live ? "" : (ENDINGS[message.finish ?? "unknown"] ?? "")));
      stats.title = message.model ?? "";
      const texts = figures(message.stats ?? {});
      setChildren(
        stats,
        texts.map((_, index) => stats.children[index] ?? element("li")),
      );
      texts.forEach((text, index) => setText(stats.children[index], text));
    },
  };
}

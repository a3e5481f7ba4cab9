// The view of one message: a node, and `update`, which brings it up to date.

import { attachmentsOf, attachmentView } from "./attachments.js";
import { callsView } from "./calls.js";
import { focusDraft } from "./composer.js";
import { copyButton, element, find, iconButton, setChildren, setText } from "./dom.js";
import { keepDrafts } from "./drafts.js";
import { editor } from "./editor.js";
import { intactImages } from "./images.js";
import { codeView, markdownIn } from "./markdown.js";
import { monitor } from "./monitor.js";
import { MAKE_ROOM } from "./remedies.js";
import { promptProgress } from "./reply.js";
import { count, duration, percent, rate } from "./units.js";

const SHORTEST_TIMED = 0.05; // seconds; over less, a rate says more about timers than about the model
const ENDINGS = {
  stopped: "Stopped.",
  length: "The reply reached its token limit, or the end of the model's context.",
  full: `The model's context is full. ${MAKE_ROOM}`,
  unknown: "Unfinished: its page was closed, or it is still being written in another tab.",
};

// `drafts` are those of the message's chat.
export function messageView(message, actions, drafts) {
  const view = { user: userView, assistant: replyView, tool: resultView }[message.role](
    message,
    actions,
    drafts,
  );
  const versions = versionsView(message, actions);
  view.actions.prepend(versions.node);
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
      find(`.versions [data-icon=${icon}], .editor textarea`, node).focus();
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

function damageNote(message) {
  const note = element("p.damage", { hidden: true });
  intactImages(message).then(({ length }) => {
    const damaged = (message.images?.length ?? 0) - length;
    note.hidden = !damaged;
    if (damaged) setText(note, `The model is not shown ${count(damaged, "damaged image")}.`);
  });
  return note;
}

function userView(message, { edit }, drafts) {
  const place = `edit ${message.id}`;
  const editButton = iconButton("pencil", "Edit", () => {
    drafts.set(place, { text: message.content, attachments: attachmentsOf(message) });
    openEditor();
    find("textarea", node).focus();
  });
  editButton.classList.add("asks");
  const actions = element(
    "div.actions",
    {},
    copyButton("Copy message", () => message.content),
    editButton,
  );
  const parts = [
    element("div.attached", {}, ...attachmentsOf(message).map(attachmentView)),
    damageNote(message),
    element("div.bubble", { dir: "auto" }, message.content),
    actions,
  ];
  const node = element("article.user", { "aria-label": "You" }, ...parts);

  function openEditor() {
    const resend = (text, attachments) => edit(message, text, attachments);
    node.replaceChildren(editor(drafts.get(place), resend, closeEditor));
  }
  function closeEditor() {
    drafts.delete(place);
    keepDrafts();
    node.replaceChildren(...parts);
    editButton.focus();
  }
  if (drafts.has(place)) openEditor();
  return { node, actions };
}

function resultView({ content }) {
  const actions = element("div.actions");
  const code = codeView();
  code.show({ text: content, label: "Tool result" });
  return { node: element("article.tool", {}, code.node, actions), actions };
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

function prefillView(message) {
  const [label, bar] = [element("span"), element("progress", { "aria-label": "Prompt read" })];
  const node = element("div.prefill", { hidden: true }, label, bar);
  return {
    node,
    update({ live }) {
      const { total, processed, time_ms } = promptProgress.get(message) ?? {};
      node.hidden = !(live && processed < total);
      if (node.hidden) return;
      const read = `Reading the prompt: ${processed.toLocaleString("en")} of ${count(total, "token")}`;
      setText(label, time_ms ? read : "Waiting for its turn…");
      bar.hidden = !time_ms;
      bar.value = processed / total;
    },
  };
}

function figures(stats) {
  const { tokens, decode_seconds, first_token_seconds, prompt_tokens, cached_tokens } = stats;
  const drafted = (stats.accepted_drafts ?? 0) + (stats.rejected_drafts ?? 0);
  return [
    tokens > 1 && decode_seconds >= SHORTEST_TIMED && `${rate((tokens - 1) / decode_seconds)} tokens/s`,
    tokens && count(tokens, "token"),
    first_token_seconds != null && `first in ${duration(first_token_seconds)}`,
    prompt_tokens &&
      `${(cached_tokens ?? 0).toLocaleString("en")} of ${prompt_tokens.toLocaleString("en")} cached`,
    drafted && `${percent((stats.accepted_drafts ?? 0) / drafted)} drafts accepted`,
  ].filter(Boolean);
}

function ending({ finish, stats }) {
  const isFull =
    finish === "length" && stats?.prompt_tokens + stats?.tokens >= (monitor.status?.context ?? NaN);
  return ENDINGS[isFull ? "full" : (finish ?? "unknown")] ?? "";
}

function replyView(message, { regenerate, answerCalls }, drafts) {
  const prefill = prefillView(message);
  const reasoning = reasoningView(message);
  const calls = callsView(message, answerCalls, drafts);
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
    prefill.node,
    reasoning.node,
    content,
    calls.node,
    note,
    footer,
  );
  return {
    node,
    actions,
    update(state) {
      node.ariaBusy = String(state.live);
      prefill.update(state);
      reasoning.update(state);
      show(message.content);
      calls.update(state);
      note.classList.toggle("error", Boolean(message.error));
      setText(note, message.error ?? (state.live ? "" : ending(message)));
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

// The conversation on show, and the replies in progress, which go on while another is shown.

import { attachmentFields } from "./attachments.js";
import { onCompose, rescueDraft, showComposer, showDraft, showRefusal } from "./composer.js";
import {
  branch,
  children,
  chosenVersions,
  lineTo,
  newConversation,
  newMessage,
  titleFor,
  turnTo,
} from "./conversation.js";
import { find, notify, setChildren, setText } from "./dom.js";
import { draftsOf, dropDrafts, moveDrafts, UNSENT_CHAT } from "./drafts.js";
import { library, open, remove, save } from "./library.js";
import { messageView } from "./message.js";
import { monitor } from "./monitor.js";
import { explain } from "./remedies.js";
import { receive, request } from "./reply.js";
import { chatLink, linkedChat, NEW_CHAT, noteUnsentChat, notedChat } from "./route.js";
import { followEnd } from "./scroll.js";
import { complete } from "./server.js";
import { editSystemPromptOf, systemPrompt } from "./system-prompt.js";

const SAVE_EVERY = 500; // milliseconds, while a reply grows
const running = new Map(); // conversation's id → { controller, reply, ended }
let unsent = newConversation(); // the new chat, until the server accepts its first message
const begunHere = new Set(); // the ids of the chats that were `unsent` before it
let shown = unsent;
let views = new Map(); // message → its view
let frame = null;

const draftKey = (conversation) => (conversation === unsent ? UNSENT_CHAT : conversation.id);
// While the chat in the address is still being read, a message would go to the one before it.
const isOpen = () => draftKey(shown) === (linkedChat() ?? UNSENT_CHAT);
const canAsk = () => monitor.ready && isOpen() && !running.has(shown.id);

const question = (content, attachments) => [{ role: "user", content, ...attachmentFields(attachments) }];

// Puts the message with this id on show, and gives it with its view's node. Null if the chat has no such.
export function showMessage(id) {
  const message = shown.messages.find((one) => one.id === id);
  if (!message) return null;
  if (!views.has(message)) {
    save(shown, turnTo(shown, id));
    draw();
  }
  return { message, node: views.get(message).node };
}

const actions = {
  regenerate: (reply) => ask(reply.parent, []),
  edit: ({ parent }, content, attachments) => ask(parent, question(content, attachments)),
  answerCalls: (reply, results) => ask(reply.id, results),
  choose: (message) => showMessage(message.id),
};

function draw() {
  const line = branch(shown);
  const run = running.get(shown.id);
  const drafts = draftsOf(draftKey(shown));
  views = new Map(
    line.map((message) => [message, views.get(message) ?? messageView(message, actions, drafts)]),
  );
  setChildren(
    find("#messages"),
    line.map((message) => views.get(message).node),
  );
  for (const [message, view] of views) {
    const siblings = children(shown, message.parent);
    view.update({ siblings, live: message === run?.reply, last: message === line.at(-1), canAsk: canAsk() });
  }
  showComposer({ canAsk: canAsk(), busy: Boolean(run) });
  if (find("#chat").hidden) return;
  setText(find("#title"), shown.title || "New chat");
  document.title = shown.title ? `${shown.title} – Candelabra` : "Candelabra";
}

// Only the growing reply, and once a frame, however fast the tokens come.
function drawReply() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    views.get(running.get(shown.id)?.reply)?.update();
  });
}

// Asks for a reply to `additions` after the message `parent`. Nothing changes unless the server accepts,
// so the caller keeps its draft until this gives true.
async function ask(parent, additions) {
  if (!canAsk()) return false;
  const conversation = shown;
  const line = lineTo(conversation, parent);
  const known = line.length;
  for (const { role, ...fields } of additions) line.push(newMessage(line.at(-1), role, fields));
  const run = { controller: new AbortController() };
  const started = performance.now();
  running.set(conversation.id, run);
  const system = systemPrompt(conversation);
  if (conversation === unsent) noteUnsentChat(conversation.id);
  showRefusal(draftKey(conversation), null);
  draw();

  let chunks;
  try {
    chunks = await complete(await request(system, line), run.controller.signal);
  } catch (error) {
    running.delete(conversation.id);
    if (!run.controller.signal.aborted) showRefusal(draftKey(conversation), explain(error));
    draw();
    return false;
  }
  run.reply = newMessage(line.at(-1), "assistant");
  const fields = {
    updated: Date.now(),
    current: run.reply.id,
    chosen_versions: chosenVersions(conversation),
  };
  if (!conversation.messages.length) fields.title = titleFor(line[0]);
  if (conversation.system == null) fields.system = system;
  save(conversation, fields, [...line.slice(known), run.reply]);
  run.ended = stream(conversation, run, chunks, started);
  if (conversation === unsent) {
    const stillOnShow = conversation === shown && isOpen() && !find("#chat").hidden;
    unsent = newConversation();
    begunHere.add(conversation.id);
    moveDrafts(UNSENT_CHAT, conversation.id);
    if (stillOnShow) location.replace(chatLink(conversation.id));
  }
  draw();
  if (conversation === shown) followEnd();
  return true;
}

async function stream(conversation, { reply, controller }, chunks, started) {
  let timer = null;
  const keep = () => {
    clearTimeout(timer);
    timer = null;
    return save(conversation, {}, [reply]);
  };
  try {
    await receive(chunks, reply, started, () => {
      timer ??= setTimeout(keep, SAVE_EVERY);
      drawReply();
    });
  } catch (error) {
    const ending = controller.signal.aborted
      ? { finish: "stopped" }
      : { finish: "error", error: explain(error).text };
    if (!reply.finish) Object.assign(reply, ending);
  }
  await keep();
  running.delete(conversation.id);
  draw();
}

export const stop = () => running.get(shown.id)?.controller.abort();

export async function discard(id) {
  const run = running.get(id);
  run?.controller.abort();
  await run?.ended;
  await remove(id);
  dropDrafts(id);
}

function deletedElsewhere({ detail: id }) {
  running.get(id)?.controller.abort();
  if (id === linkedChat()) {
    rescueDraft(id);
    notify("This chat was deleted in another tab.");
  }
  dropDrafts(id);
}

export async function showChat(id) {
  // Back has led to where a chat was begun, which the reader left before it had an address of its own.
  if (!id && begunHere.has(notedChat())) return location.replace(chatLink(notedChat()));
  showDraft(id ?? UNSENT_CHAT);
  draw();
  const conversation = id ? await open(id).catch((error) => notify(error.message, true)) : unsent;
  if (id !== linkedChat()) return; // the address has moved on
  if (!conversation) return location.replace(NEW_CHAT);
  if (conversation !== shown) {
    shown = conversation;
    followEnd();
  }
  draw();
}

onCompose({
  send: (content, attachments) => ask(branch(shown).at(-1)?.id, question(content, attachments)),
  stop,
});
editSystemPromptOf(() => (shown !== unsent && isOpen() ? shown : null));
monitor.addEventListener("change", draw);
library.addEventListener("deleted", deletedElsewhere);
library.addEventListener("change", draw);
library.addEventListener("elsewhere", () => linkedChat() && showChat(linkedChat()));
addEventListener("beforeunload", (event) => running.size && event.preventDefault());

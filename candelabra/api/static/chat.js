// The conversation on show, and the replies in progress, which go on while another is shown.

import { onCompose, showComposer, showRefusal } from "./composer.js";
import { branch, children, lineTo, newConversation, newMessage, titleFor } from "./conversation.js";
import { find, notify, setChildren, setText } from "./dom.js";
import { library, open, remove, save } from "./library.js";
import { messageView } from "./message.js";
import { monitor } from "./monitor.js";
import { receive, request } from "./reply.js";
import { chatLink, linkedChat, NEW_CHAT } from "./route.js";
import { followEnd } from "./scroll.js";
import { complete } from "./server.js";

const SAVE_EVERY = 500; // milliseconds, while a reply grows
const running = new Map(); // conversation's id → { controller, reply, ended }
let shown = newConversation();
let views = new Map(); // message → its view
let frame = null;

const canAsk = () => monitor.ready && !running.has(shown.id);

const actions = {
  regenerate: (reply) => ask(reply.parent, []),
  edit: ({ parent }, content, images) => ask(parent, [{ role: "user", content, images }]),
  answerCalls: (reply, results) => ask(reply.id, results),
  choose(message) {
    save(shown, { current: message.id });
    draw();
    return views.get(message);
  },
};

function draw() {
  const line = branch(shown);
  const run = running.get(shown.id);
  views = new Map(line.map((message) => [message, views.get(message) ?? messageView(message, actions)]));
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
  showRefusal("");
  draw();

  let chunks;
  try {
    chunks = await complete(request(line), run.controller.signal);
  } catch (error) {
    running.delete(conversation.id);
    if (!run.controller.signal.aborted) showRefusal(error.message);
    draw();
    return false;
  }
  run.reply = newMessage(line.at(-1), "assistant");
  const title = conversation.messages.length ? {} : { title: titleFor(line[0]) };
  save(conversation, { ...title, updated: Date.now(), current: run.reply.id }, [
    ...line.slice(known),
    run.reply,
  ]);
  run.ended = stream(conversation, run, chunks, started);
  if (conversation === shown && !find("#chat").hidden) location.replace(chatLink(conversation.id));
  draw();
  followEnd();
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
      : { finish: "error", error: error.message };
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
}

export async function showChat(id) {
  const conversation = id ? await open(id).catch((error) => notify(error.message, true)) : newConversation();
  if (id !== linkedChat()) return; // the address has moved on
  if (!conversation) return location.replace(NEW_CHAT);
  if (conversation !== shown) {
    shown = conversation;
    showRefusal("");
    followEnd();
  }
  draw();
}

onCompose({
  send: (content, images) => ask(branch(shown).at(-1)?.id, [{ role: "user", content, images }]),
  stop,
});
monitor.addEventListener("change", draw);
library.addEventListener("change", draw);
library.addEventListener("elsewhere", () => linkedChat() && showChat(linkedChat()));
addEventListener("beforeunload", (event) => running.size && event.preventDefault());

// The chat page. Words from the user or the model enter the document only as text nodes.

import { chat, health, modelName } from "./server.js";

const find = (selector, root = document) => root.querySelector(selector);
const clone = (template) => find(template).content.firstElementChild.cloneNode(true);
const input = find("textarea");

let conversation = [];
let running = null; // the AbortController of the reply in progress
let ready = false;

function showControls() {
  find("#send").disabled = !ready || !input.value.trim();
  find("#send").hidden = Boolean(running);
  find("#stop").hidden = !running;
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

function rankBar({ rank, phase, loaded, total }) {
  const [unit, size] = total < 2 ** 30 ? ["MiB", 2 ** 20] : ["GiB", 2 ** 30];
  const amount = (bytes) => (bytes / size).toFixed(1);
  const bar = clone("#rank");
  find(".phase", bar).textContent = `Rank ${rank}: ${phase}`;
  find(".bytes", bar).textContent = total ? `${amount(loaded)} of ${amount(total)} ${unit}` : "";
  find("progress", bar).value = total ? loaded / total : 0;
  return bar;
}

async function watchServer() {
  const { status, cause, ranks = [] } = await health();
  const wasReady = ready;
  ready = status === "ready";
  find("#status").hidden = ready;
  find("#status-text").textContent = cause ?? "Loading the model…";
  find("#status-text").classList.toggle("error", status === "failed");
  find("#ranks").replaceChildren(...ranks.map(rankBar));
  showControls();
  setTimeout(watchServer, status === "loading" ? 300 : 3000);
  if (status !== "failed" && !wasReady) find("#model").textContent = await modelName();
}

// Keeps the end in view through a change, unless the reader has scrolled away from it.
function following(change) {
  const main = find("main");
  const atEnd = main.scrollHeight - main.scrollTop - main.clientHeight < 40;
  change();
  if (atEnd) main.scrollTop = main.scrollHeight;
}

async function ask(text) {
  const turns = conversation; // "New chat" may replace it while the reply runs
  const question = { role: "user", content: text };
  const bubble = Object.assign(document.createElement("article"), { className: "user", textContent: text });
  const reply = clone("#reply");
  const [reasoning, content, note] = [".reasoning", ".content", ".note"].map((part) => find(part, reply));
  find("#messages").append(bubble, reply);
  reply.ariaBusy = "true";
  reply.scrollIntoView();

  running = new AbortController();
  showControls();
  try {
    for await (const { delta, finish_reason } of chat([...turns, question], running.signal)) {
      following(() => {
        if (delta.reasoning_content) {
          find("details", reply).hidden = false;
          reasoning.append(delta.reasoning_content);
        }
        if (delta.content) content.append(delta.content);
        if (finish_reason === "length") note.textContent = "The reply reached the end of the model's context.";
      });
    }
  } catch (error) {
    const stopped = running.signal.aborted;
    note.classList.toggle("error", !stopped);
    following(() => (note.textContent = stopped ? "Stopped." : error.message));
  }

  // A refused message stays out of the history, or it would have every later one refused too.
  if (content.textContent || !note.classList.contains("error")) {
    turns.push(question, {
      role: "assistant",
      content: content.textContent,
      reasoning_content: reasoning.textContent,
    });
  }
  reply.ariaBusy = "false";
  running = null;
  showControls();
}

find("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = input.value.trim();
  if (!text || !ready || running) return;
  input.value = "";
  input.focus();
  ask(text);
});

input.addEventListener("input", showControls);
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  find("form").requestSubmit();
});

find("#stop").addEventListener("click", () => {
  running?.abort();
  input.focus();
});

find("#new-chat").addEventListener("click", () => {
  running?.abort();
  conversation = [];
  find("#messages").replaceChildren();
  input.focus();
});

watchServer();

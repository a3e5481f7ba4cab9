// The status view: totals, the ranks, plots of the last minutes, and the restarts.

import { element, find, setChildren, setText } from "./dom.js";
import { monitor } from "./monitor.js";
import { gauge, perSecond, perWorkingSecond } from "./series.js";
import { percent, rate, size } from "./units.js";

const LATE = 3; // seconds without a heartbeat

const whole = (number) => number.toLocaleString("en");
const share = (part, all) => (all ? percent(part / all) : "–");

const PLOTS = [
  {
    title: "Decode",
    lines: { "tokens/s": perWorkingSecond((counts) => counts.generation_tokens) },
    show: rate,
    least: 10,
  },
  {
    title: "Prefill",
    lines: {
      "tokens/s": perWorkingSecond((counts) => counts.prompt_tokens - counts.prefix_cache_hits),
      "from cache": perSecond((counts) => counts.prefix_cache_hits),
    },
    show: rate,
    least: 10,
  },
  {
    title: "Queue",
    lines: {
      running: gauge((gauges) => gauges.num_requests_running),
      waiting: gauge((gauges) => gauges.num_requests_waiting),
    },
    show: whole,
    least: 4,
    tick: (value) => (Number.isInteger(value) ? value : ""),
  },
  {
    title: "KV cache",
    lines: { "in use": gauge((gauges) => 100 * gauges.kv_cache_usage_perc) },
    show: (value) => `${value.toFixed(1)}%`,
    least: 10,
    tick: (value) => `${value}%`,
  },
];

const cards = [];
let plots = null; // a promise, as their library loads with the first visit

function showFacts(list, facts) {
  Object.entries(facts).forEach(([name, value], index) => {
    if (!list.children[index]) list.append(element("div", {}, element("dt", {}, name), element("dd")));
    setText(list.children[index].lastChild, value);
  });
}

function rankCard({ device, phase, loaded, total, step, memory, silence }, rank) {
  const heading = () =>
    element(
      "header",
      {},
      element("i.flame"),
      element("h3", {}, `Rank ${rank}`),
      element("small", {}, device),
      element("span.phase"),
    );
  const card = (cards[rank] ??= element("section.card.rank-card", {}, heading(), element("dl")));
  const late = phase === "serving" && silence > LATE;
  card.dataset.pulse = late ? "late" : phase === "serving" ? "steady" : "loading";
  setText(
    find(".phase", card),
    late ? "silent" : phase === "loading" ? `loading ${share(loaded, total)}` : phase,
  );
  showFacts(find("dl", card), {
    Heartbeat: phase === "starting" ? "–" : `${silence.toFixed(1)} s ago`,
    Memory: memory ? size(memory) : "–",
    Step: whole(step),
    Restarts: whole(monitor.status.restarts.filter((restart) => restart.rank === rank).length),
  });
  return card;
}

// What a rank last said of itself no longer holds once the server has failed or is silent.
function showRanksAs(phase) {
  for (const card of cards) {
    card.dataset.pulse = "none";
    setText(find(".phase", card), phase);
    setText(find("dd", card), "–"); // its heartbeat
  }
}

function showRestarts(restarts) {
  const list = find("#restarts");
  const wanted = restarts.map(({ time }) => time).join();
  if (list.dataset.shown === wanted) return;
  list.dataset.shown = wanted;
  const item = ({ time, cause }) =>
    element("li", {}, element("time", {}, new Date(1000 * time).toLocaleString()), cause);
  list.replaceChildren(...restarts.map(item).reverse());
}

function showFigures(status) {
  const { counts } = status;
  find("#status-body").hidden = false;
  showFacts(find("#totals"), {
    "Reply tokens": whole(counts.generation_tokens),
    "Prompt tokens": whole(counts.prompt_tokens),
    "Cache hits": share(counts.prefix_cache_hits, counts.prefix_cache_queries),
    "Drafts accepted": share(counts.spec_decode_num_accepted_tokens, counts.spec_decode_num_draft_tokens),
    Preemptions: whole(counts.num_preemptions),
    Context: status.context ? whole(status.context) : "–",
  });
  setChildren(find("#ranks"), status.ranks.map(rankCard));
  showRestarts(status.restarts);
}

async function draw() {
  if (find("#status").hidden) return;
  const { status, health, needsKey } = monitor;
  setText(
    find("#status-note"),
    needsKey ? "The status needs an API key. Enter it in the settings." : (health.cause ?? ""),
  );
  find("#status-body").classList.toggle("stale", !status);
  if (status) showFigures(status);
  if (!status || health.status === "failed") showRanksAs(status ? "stopped" : "unknown");
  if (find("#status-body").hidden) return;
  plots ??= import("./plot.js").then(({ plot }) => PLOTS.map(plot));
  setChildren(
    find("#plots"),
    (await plots).map((one) => one.node),
  );
  for (const one of await plots) one.update(monitor.history);
}

export function showStatus() {
  setText(find("#title"), "Status");
  document.title = "Status – Candelabra";
  find("#status").focus();
  draw();
}

monitor.addEventListener("change", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw); // a canvas keeps its colours

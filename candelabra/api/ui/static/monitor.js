// Keep asking the server how it is.

import { health, status } from "./server.js";
import { setting, settingEvents } from "./settings.js";

export const HISTORY_SECONDS = 300;

export const monitor = Object.assign(new EventTarget(), {
  health: { status: "connecting" },
  status: null, // while the server does not give it
  history: [], // the recent answers of `status`, each with its `time` in seconds
  needsKey: false,
  ready: false,
});

let refusedKey = null; // asking again with it would only fill the logs
let wake = () => {};

async function readStatus() {
  const key = setting("key");
  if (key === refusedKey) return null;
  try {
    const answer = await status();
    refusedKey = null;
    return { ...answer, time: Date.now() / 1000 };
  } catch (error) {
    refusedKey = error.status === 401 ? key : null;
    return null;
  }
}

async function poll() {
  [monitor.health, monitor.status] = await Promise.all([health(), readStatus()]);
  if (monitor.health.status === "failed") refusedKey = null; // the next server may have other keys
  monitor.needsKey = refusedKey !== null;
  // While the ranks restart, a request only waits.
  monitor.ready = ["ready", "recovering"].includes(monitor.health.status) && !monitor.needsKey;
  if (monitor.status) {
    const { time } = monitor.status;
    monitor.history = monitor.history.filter((sample) => sample.time > time - HISTORY_SECONDS);
    // Rates over less time than this would only be noise.
    if (time - (monitor.history.at(-1)?.time ?? 0) > 0.9) monitor.history.push(monitor.status);
  }
  monitor.dispatchEvent(new Event("change"));
}

export async function watchServer() {
  settingEvents.addEventListener("change", () => wake());
  document.addEventListener("visibilitychange", () => wake());
  for (;;) {
    await poll();
    const pause = document.hidden ? 5000 : monitor.health.ranks ? 300 : 1000;
    await new Promise((resolve) => setTimeout((wake = resolve), pause));
  }
}

// The page's calls to the server. Paths are relative, so that it works behind a proxy's prefix.

import { setting } from "./settings.js";
import { createParser } from "./vendor/eventsource-parser.js";

const PATIENCE = 10_000; // milliseconds for an answer that takes no work

async function call(path, options) {
  // A header holds bytes, and the server compares the key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(setting("key").trim()));
  const headers = { "Content-Type": "application/json", ...(key && { "X-Api-Key": key }) };
  const response = await fetch(path, { headers, ...options }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, body });
}

const get = async (path) => (await call(path, { signal: AbortSignal.timeout(PATIENCE) })).json();

export const status = () => get("ui/status");

export const health = () =>
  get("health").catch((error) =>
    error.body?.status ? error.body : { status: "failed", cause: error.message },
  );

// Throws if the server refuses. Else gives the reply's chunks, which throw unless they reach the end.
export async function complete(fields, signal) {
  // A chunk may hold several tokens, and a reply that is stopped has no last chunk to count them.
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...fields, stream: true, stream_options, return_progress: true });
  return chunks((await call("v1/chat/completions", { method: "POST", body, signal })).body);
}

async function* chunks(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  const events = [];
  const parser = createParser({ onEvent: (event) => events.push(event.data) });
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the reply ended.");
    parser.feed(value);
    for (const data of events.splice(0)) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

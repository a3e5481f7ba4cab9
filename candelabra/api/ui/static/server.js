// The page's calls to the server. Paths are relative, so that it works behind a proxy's prefix.

import { setting } from "./settings.js";
import { createParser } from "./vendor/eventsource-parser.js";

const PATIENCE = 10_000; // milliseconds for an answer that takes no work
const LONGEST_SILENCE = 12_000; // milliseconds; the server keeps a stream alive at least every 10 seconds

const lastHeard = new Map(); // an open stream → when its last bytes came
export const isReplyArriving = () =>
  [...lastHeard.values()].some((time) => performance.now() - time < LONGEST_SILENCE);

// With `code` and `param` as in the API's errors, and the HTTP `status`, which is 0 if no answer came.
const failure = (message, fields) => Object.assign(new Error(message), fields);

async function call(path, options) {
  // A header holds bytes, and the server compares the key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(setting("key").trim()));
  const headers = { "Content-Type": "application/json", ...(key && { "X-Api-Key": key }) };
  const response = await fetch(path, { headers, ...options }).catch(() => {
    throw failure("The server does not answer.", { status: 0 });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw failure(message, { ...body?.error, status: response.status, body });
}

const get = async (path) => (await call(path, { signal: AbortSignal.timeout(PATIENCE) })).json();

export const status = () => get("ui/status");

// The server's own report, or the status "offline" if nothing or only a proxy answers.
export const health = () =>
  get("health").catch(({ body, code, message }) => {
    if (body?.status) return body;
    return code === "shutting_down" ? { status: "draining" } : { status: "offline", cause: message };
  });

// Throws if the server refuses. Else gives the reply's chunks, which throw unless they reach the end.
export async function complete(fields, signal) {
  // A chunk may hold several tokens, and a reply that is stopped has no last chunk to count them.
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const reports = { return_progress: true, timings_per_token: true };
  const body = JSON.stringify({ ...fields, stream: true, stream_options, ...reports });
  return chunks((await call("v1/chat/completions", { method: "POST", body, signal })).body);
}

async function* chunks(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  const events = [];
  const parser = createParser({ onEvent: (event) => events.push(event.data) });
  try {
    for (;;) {
      lastHeard.set(body, performance.now());
      const { done, value } = await reader.read().catch(() => ({ done: true }));
      if (done) throw new Error("The connection closed before the reply ended.");
      parser.feed(value);
      for (const data of events.splice(0)) {
        if (data === "[DONE]") return;
        const chunk = JSON.parse(data);
        if (chunk.error) throw failure(chunk.error.message, chunk.error);
        yield chunk;
      }
    }
  } finally {
    lastHeard.delete(body);
  }
}

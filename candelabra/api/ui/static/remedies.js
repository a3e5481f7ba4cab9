// The API's errors speak to programs. This says what a person can do about them on the page.

import { NUMBERS } from "./settings.js";
import { labelOf } from "./settings-dialog.js";

export const MAKE_ROOM = "To leave a long history behind, edit an earlier message or start a new chat.";

// No answer, a proxy's word that none came, a server that loads or stops, and a key that it refused.
const PASSING = [0, 401, 502, 503, 504];

function remedy({ status, code, param }) {
  if (code === "context_length_exceeded" || status === 413) {
    const what = status === 413 ? "one request" : "the model's context";
    return `This is too much for ${what}. Shorten the message or remove an attachment. ${MAKE_ROOM}`;
  }
  if (param === "tools" || Object.hasOwn(NUMBERS, param)) {
    return `The server does not take this value of ${labelOf(param)}. Change or clear it in Settings.`;
  }
  return null;
}

// Gives the `text` to show, and `untilReady` if that holds only until the server is ready.
export function explain(error) {
  const advice = remedy(error);
  const text = advice ? `${advice}\nThe server said: ${error.message}` : error.message;
  return { text, untilReady: PASSING.includes(error.status) };
}

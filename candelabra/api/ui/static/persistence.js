// Ask the browser not to clear the saved chats when it runs short of space, and say so if it will not promise.

import { find } from "./dom.js";

let asked = false;

// Some browsers put the question to the user, so call this only when there is something to keep.
export async function askToKeepStorage() {
  if (asked) return;
  asked = true;
  // A page that came over plain HTTP from another machine has no `storage`.
  const promised = await navigator.storage?.persist().catch(() => false);
  find("#may-clear").hidden = Boolean(promised);
}

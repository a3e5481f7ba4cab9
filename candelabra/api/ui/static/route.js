// The address says what is on show, so that reload, Back and bookmarks work.

export const NEW_CHAT = "#/";
export const STATUS = "#/status";

const linked = () => new URLSearchParams(location.hash.split("?")[1]);

// A `hit` of a search has the `message`'s id, the `part` of it, and the words to `find` there.
export const chatLink = (id, hit) => `#/chat?${new URLSearchParams({ id, ...hit })}`;
export const linkedChat = () => linked().get("id");

// Gives the hit in the address, if there is one, and takes it out, so that a reload stays where the reader is.
export function takeLinkedHit() {
  const { id, ...hit } = Object.fromEntries(linked());
  if (!hit.message) return null;
  history.replaceState(history.state, "", chatLink(id));
  return hit;
}

// A new chat gets its address when the server accepts its first message. Until then, the entry in the
// browser's history holds its id.
export const noteUnsentChat = (id) => history.replaceState({ chat: id }, "");
export const notedChat = () => history.state?.chat;

// The address says what is on show, so that reload, Back and bookmarks work.

export const NEW_CHAT = "#/";
export const STATUS = "#/status";
export const chatLink = (id) => `#/chat?${new URLSearchParams({ id })}`;
export const linkedChat = () => new URLSearchParams(location.hash.split("?")[1]).get("id");

// A conversation is a tree of messages: an edit or a new try is a sibling, so nothing is overwritten.

// Not randomUUID, which a page that came over plain HTTP lacks.
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(4)), (word) => word.toString(36)).join("");

export const newConversation = () => ({
  id: newId(),
  title: "",
  updated: Date.now(),
  current: null,
  messages: [],
});

export function newMessage(parent, role, fields) {
  return { id: newId(), parent: parent?.id ?? null, role, created: Date.now(), content: "", ...fields };
}

export function titleFor({ content, text_files }) {
  const text = content.trim() || (text_files?.[0]?.name ?? "");
  const letters = [...text.slice(0, 400).replace(/\s+/g, " ")];
  return letters.length > 60 ? `${letters.slice(0, 59).join("")}…` : letters.join("") || "Image";
}

// The messages that follow the one with this id, oldest first.
export function children(conversation, id) {
  return conversation.messages.filter(({ parent }) => parent === id).sort((a, b) => a.created - b.created);
}

// From the first message to the one with this id.
export function lineTo(conversation, id) {
  const byId = new Map(conversation.messages.map((message) => [message.id, message]));
  const line = [];
  for (let message = byId.get(id); message; message = byId.get(message.parent)) line.push(message);
  return line.reverse();
}

// The branch on show: through the current message, and from there by the newest child.
export function branch(conversation) {
  const line = lineTo(conversation, conversation.current);
  for (let next; (next = children(conversation, line.at(-1)?.id ?? null).at(-1));) line.push(next);
  return line;
}

// The ids of the versions that were on show when their branch was last left. The newest needs no entry.
export function chosenVersions(conversation) {
  const chosen = new Set(conversation.chosen_versions);
  for (const message of branch(conversation)) {
    const versions = children(conversation, message.parent);
    for (const { id } of versions) chosen.delete(id);
    if (message !== versions.at(-1)) chosen.add(message.id);
  }
  return chosen.size ? [...chosen] : undefined;
}

// The conversation's fields that put this message on show, and what followed it when it was last seen.
export function turnTo(conversation, id) {
  const chosen_versions = chosenVersions(conversation);
  for (let versions; (versions = children(conversation, id)).length;) {
    id = (versions.find((version) => chosen_versions?.includes(version.id)) ?? versions.at(-1)).id;
  }
  return { current: id, chosen_versions };
}

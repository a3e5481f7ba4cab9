// The list of conversations, with search, rename and delete. On a narrow screen it is a drawer.

import { discard } from "./chat.js";
import { element, find, iconButton, notify, setChildren, setText } from "./dom.js";
import { library, list, open, save } from "./library.js";
import { askToKeepStorage } from "./persistence.js";
import { chatLink, linkedChat } from "./route.js";
import { searchChats } from "./search.js";
import { exportChats } from "./transfer.js";

const TYPING_PAUSE = 120; // milliseconds
const search = find("#search");
const narrow = matchMedia("(max-width: 50rem)");
const rows = new Map(); // by id
const headings = new Map();
let drawings = 0;
let typing = null;

function showSidebar(shown) {
  const hadFocus = find("#sidebar").contains(document.activeElement);
  document.body.classList.toggle("with-sidebar", shown);
  find("#toggle-sidebar").ariaExpanded = String(shown);
  find("#sidebar").inert = !shown;
  find("#stage").inert = shown && narrow.matches;
  if (shown && narrow.matches) find("#close-sidebar").focus();
  else if (!shown && hadFocus) find("#toggle-sidebar").focus();
}

export const closeDrawer = () => narrow.matches && showSidebar(false);

export function focusSearch() {
  showSidebar(true);
  search.focus();
  search.select();
}

function age(time) {
  const days = (new Date().setHours(24, 0, 0, 0) - time) / 86_400_000;
  return days <= 1 ? "Today" : days <= 2 ? "Yesterday" : days <= 7 ? "This week" : "Earlier";
}

function rename(row, id) {
  const link = find("a", row);
  const input = element("input", { "aria-label": "Title", value: find(".title", row).textContent });
  input.addEventListener("keydown", (event) => {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.key === "Escape") input.value = "";
    link.focus();
  });
  input.addEventListener("blur", async () => {
    const title = input.value.trim();
    input.remove();
    const conversation = title && (await open(id));
    if (conversation && conversation.title !== title) save(conversation, { title, renamed: Date.now() });
  });
  row.append(input);
  input.focus();
  input.select();
}

function confirmDelete(row, id) {
  const dialog = find("#confirm");
  setText(find("q", dialog), find(".title", row).textContent);
  dialog.returnValue = "";
  dialog.onclose = async () => {
    if (dialog.returnValue !== "delete") return;
    await discard(id).catch((error) => notify(`The chat was not deleted: ${error.message}`, true));
    find("#new-chat").focus();
  };
  dialog.showModal();
}

function row({ id, title }, { excerpt = "", hit }) {
  if (!rows.has(id)) {
    const node = element(
      "div.row",
      {},
      element("a", {}, element("span.title"), element("span.excerpt")),
      iconButton("pencil", "Rename", () => rename(node, id)),
      iconButton("download", "Export", () => exportChats([{ id, title: find(".title", node).textContent }])),
      iconButton("trash-2", "Delete", () => confirmDelete(node, id)),
    );
    rows.set(id, node);
  }
  const node = rows.get(id);
  setText(find(".title", node), title || "Untitled");
  setText(find(".excerpt", node), excerpt);
  Object.assign(find("a", node), {
    href: chatLink(id, hit),
    ariaCurrent: linkedChat() === id ? "page" : null,
  });
  return node;
}

async function draw() {
  const drawing = ++drawings;
  const query = search.value.trim();
  const heads = await list();
  if (heads.length) askToKeepStorage();
  if (drawing !== drawings) return;
  const matches = await searchChats(heads, query);
  if (drawing !== drawings) return;
  const nodes = new Set();
  for (const [index, head] of heads.entries()) {
    if (!matches[index]) continue;
    const group = age(head.updated);
    if (!headings.has(group)) headings.set(group, element("h2", {}, group));
    nodes.add(headings.get(group)).add(row(head, matches[index]));
  }
  if (library.unreadable) nodes.add(element("p", {}, "The browser's storage cannot be read."));
  if (!nodes.size) nodes.add(element("p", {}, query ? "No chat matches." : "Your chats will appear here."));
  setChildren(find("#chats"), [...nodes]);
}

// Esc undoes one thing at a time. What is left over for it goes on to stop the reply.
function onEscape(event) {
  if (event.key !== "Escape" || event.isComposing) return;
  if (event.target === search && search.value) {
    search.value = "";
    search.dispatchEvent(new Event("input"));
  } else if (narrow.matches) {
    closeDrawer();
  } else {
    return;
  }
  event.preventDefault();
}

search.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(draw, search.value ? TYPING_PAUSE : 0);
});
library.addEventListener("change", draw);
addEventListener("hashchange", draw);
find("#toggle-sidebar").addEventListener("click", () => showSidebar(find("#sidebar").inert));
find("#close-sidebar").addEventListener("click", closeDrawer);
find("#scrim").addEventListener("click", closeDrawer);
find("#sidebar").addEventListener("click", ({ target }) => target.closest("a") && closeDrawer());
find("#sidebar").addEventListener("keydown", onEscape);
narrow.addEventListener("change", () => showSidebar(!narrow.matches));
showSidebar(!narrow.matches);
draw();

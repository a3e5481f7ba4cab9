// A reply's tool calls. The page runs no tool: the reader types each result.

import { focusDraft } from "./composer.js";
import { element, setChildren } from "./dom.js";
import { draftAt, keepDrafts } from "./drafts.js";
import { codeView } from "./markdown.js";

function resultField(draft) {
  function oninput({ target }) {
    draft.text = target.value;
    keepDrafts();
  }
  return element("textarea", { rows: 1, oninput }, draft.text);
}

function resultsForm(reply, answerCalls, drafts) {
  const places = reply.tool_calls.map((_, i) => `result ${i} ${reply.id}`);
  const fields = places.map((place) => resultField(draftAt(drafts, place)));
  const labels = reply.tool_calls.map(({ name }, i) => element("label", {}, `Result of ${name}`, fields[i]));
  async function onsubmit(event) {
    event.preventDefault();
    const results = reply.tool_calls.map(({ id }, i) => ({
      role: "tool",
      tool_call_id: id,
      content: fields[i].value,
    }));
    if (!(await answerCalls(reply, results))) return;
    for (const place of places) drafts.delete(place);
    keepDrafts();
    focusDraft();
  }
  return element("form.results", { onsubmit }, ...labels, element("button.asks", {}, "Return results"));
}

export function callsView(reply, answerCalls, drafts) {
  const node = element("div.calls");
  const cards = [];
  let form = null;
  return {
    node,
    update({ last }) {
      const calls = reply.tool_calls ?? [];
      calls.forEach(({ name, arguments: text }, index) => {
        (cards[index] ??= codeView()).show({ text, language: "json", label: name, icon: "wrench" });
      });
      const awaited = last && calls.length > 0 && reply.finish === "tool_calls";
      form = awaited ? (form ?? resultsForm(reply, answerCalls, drafts)) : null;
      setChildren(node, [...cards.map((card) => card.node), ...(form ? [form] : [])]);
    },
  };
}

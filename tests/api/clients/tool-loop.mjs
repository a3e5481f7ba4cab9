// A streamed tool loop through Node's own fetch.
// Run: node tool-loop.mjs BASE_URL. It prints the model's last answer.

const parameters = { type: "object", properties: { city: { type: "string" } } };
const tools = [
  { type: "function", function: { name: "get_weather", description: "The weather in a city", parameters } },
];

async function* deltas(messages) {
  const response = await fetch(`${process.argv[2]}/chat/completions`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ stream: true, temperature: 0, messages, tools }),
  });
  if (!response.ok) throw new Error(await response.text());
  let rest = "";
  for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
    const events = (rest + text).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (event.startsWith("data: ")) yield JSON.parse(event.slice("data: ".length)).choices[0].delta;
    }
  }
  throw new Error("the stream has no end");
}

async function reply(messages) {
  const message = { role: "assistant", content: "", tool_calls: [] };
  for await (const delta of deltas(messages)) {
    message.content += delta.content ?? "";
    for (const { index, ...call } of delta.tool_calls ?? []) {
      if (call.id) message.tool_calls[index] = call;
      else message.tool_calls[index].function.arguments += call.function.arguments;
    }
  }
  return message;
}

const messages = [{ role: "user", content: "What is the weather in Oslo?" }];
let message;
do {
  message = await reply(messages);
  const results = message.tool_calls.map(({ id }) => ({ role: "tool", tool_call_id: id, content: "snow" }));
  messages.push(message, ...results);
} while (message.tool_calls.length);
console.log(message.content);

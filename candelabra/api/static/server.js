// The page's calls to the server. Paths are relative, so that it works behind a proxy's prefix.

export async function health() {
  try {
    return await (await fetch("health")).json();
  } catch {
    return { status: "failed", cause: "The server does not answer." };
  }
}

export async function modelName() {
  return (await (await fetch("v1/models")).json()).data[0].id;
}

// Yields the choice of each chunk. Throws unless the reply reaches its end.
export async function* chat(messages, signal) {
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ messages, stream: true }),
    signal,
  });
  if (!response.ok) throw new Error((await response.json()).error.message);
  for await (const line of lines(response.body)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk.choices[0];
  }
  throw new Error("The connection closed before the reply ended.");
}

async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const whole = (rest + read.value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}

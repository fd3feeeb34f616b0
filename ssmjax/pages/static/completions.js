// Asks the served model for text, and reads its answer as it streams.

import { checked, source } from "./source.js";

function lost() {
  throw new Error("The server does not answer. Check that it is running, and try again.");
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(lost);
  let unfinished = "";
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}

/** Whether it can `chat`, its default `sampling`, and the server's `max_tokens`. */
export async function servedModel(signal) {
  const { data } = await (await checked(await fetch("v1/models", { signal }))).json();
  return data[0];
}

/** A body that is too large for the server has the same cure as a full context. */
export const isTooLong = (error) => error.code === "context_length_exceeded" || error.status === 413;

/** Passes each piece to `onText`. Returns the count of `tokens`, and whether a limit cut them off. */
export async function complete(asked, onText, signal) {
  // Another run may have taken the port since the last poll, and must not be sent this one's conversation.
  await source.runs(signal).catch((error) => (error.status ? Promise.reject(error) : lost()));
  const body = JSON.stringify({ ...asked, stream: true, stream_options: { include_usage: true } });
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body, signal };
  const response = await checked(await fetch(asked.messages ? "v1/chat/completions" : "v1/completions", options).catch(lost));
  let usage, finish;
  for await (const event of events(response)) {
    signal.throwIfAborted(); // one read may hold many events
    if (event.error) throw new Error(event.error.message);
    const [choice] = event.choices;
    onText(choice?.text ?? choice?.delta?.content ?? "");
    finish = choice?.finish_reason ?? finish;
    usage = event.usage ?? usage;
  }
  if (!usage) throw new Error("The server closed the stream early.");
  return { tokens: usage.completion_tokens, isCut: finish === "length" };
}

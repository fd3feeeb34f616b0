// The form that prompts the model that this server holds, for a completion or in a conversation.

import { complete, isTooLong, servedModel } from "./completions.js";
import { Conversation } from "./conversation.js";
import { element, keepingEnd } from "./dom.js";

function whyCut(tokens, tokensAsked, serversLimit) {
  if (tokens >= serversLimit) return `Cut off at ${serversLimit.toLocaleString("en")} tokens, the most that this server writes at once.`;
  return tokens < tokensAsked ? "Cut off because the model's context is full." : "Cut off at the token limit. Raise Tokens for more.";
}

/** Gives its `node`, and `offer(isOpen)` to say whether the server still takes prompts. */
export function promptBox(model, identity, signal) {
  const number = (attributes) => element("input", { type: "number", ...attributes });
  const prompt = element("textarea", { rows: 2, "aria-label": "Prompt" });
  const fields = {
    max_tokens: number({ min: 1, value: 200, required: "" }),
    temperature: number({ min: 0, step: "any", value: 0.8, required: "" }),
    tokens_per_second: number({ min: 1, step: "any", placeholder: "any" }),
  };
  const button = element("button.primary", { onclick: press });
  const output = element("pre.sample.scroll", { id: "completion" });
  const outcome = element("span", { id: "outcome", role: "status" });
  const isChat = element("input", { type: "checkbox", onchange: changeMode });
  const chatChoice = element("label", { hidden: "" }, isChat, "Chat");
  const again = element("button", { type: "button", onclick: startAgain }, "New conversation");
  const forget = element("button", { type: "button", hidden: "", onclick: forgetAndSend }, "Forget older turns and send");
  const conversation = new Conversation(identity, prompt, signal);
  let stopping = null; // of the request under way
  let suiting = null; // the form to the model
  let serversLimit = Infinity;

  function say(words, kind = "muted") {
    [outcome.textContent, outcome.className, forget.hidden] = [words, kind, true];
  }

  function showControls() {
    const verb = isChat.checked ? "Send" : "Complete";
    // Stop submits nothing, so no field's validation can block it, and Enter in a field does not press it.
    [button.type, button.textContent] = stopping ? ["button", "Stop"] : ["submit", verb];
    again.hidden = !isChat.checked;
    output.hidden = isChat.checked || !output.hasChildNodes();
    prompt.placeholder = `${isChat.checked ? "Your message" : "Text for the model to continue"}. Ctrl+Enter sends it.`;
  }

  function stop() {
    stopping?.abort();
    stopping = null;
    conversation.end("Stopped.");
    showControls();
  }

  function press(event) {
    // The second click of a double click would land on the opposite of what the first one pressed.
    const isRepeat = event.detail > 1;
    if (isRepeat || stopping) event.preventDefault();
    if (isRepeat || !stopping) return;
    stop();
    say("Stopped");
  }

  function changeMode() {
    stop();
    conversation.show(isChat.checked);
    say("");
  }

  function startAgain(event) {
    if (event.detail > 1) return; // a double click on another button may end here, as the form changes height
    conversation.clear();
    changeMode();
  }

  function forgetAndSend() {
    if (!form.reportValidity()) return;
    if (prompt.value.trim()) conversation.forgetOlderHalf();
    send();
  }

  async function suitModel() {
    const { chat, sampling, max_tokens } = await servedModel(signal);
    serversLimit = max_tokens;
    if (chat) fields.max_tokens.value = 1024;
    for (const name of ["max_tokens", "temperature"]) fields[name].value = sampling[name] ?? fields[name].value;
    if (!chat) return;
    chatChoice.hidden = false;
    isChat.checked = true;
    changeMode();
  }

  /** Each returns what to ask for, and where the answer's text goes. */
  const beginReply = () => [{ messages: conversation.begin() }, (piece) => conversation.append(piece)];

  function beginCompletion() {
    const text = new Text();
    output.replaceChildren(element("b", prompt.value), text);
    return [{ prompt: prompt.value }, (piece) => keepingEnd(output, () => text.appendData(piece))];
  }

  function showEnd({ tokens, isCut }, tokensAsked, seconds) {
    const remark = isCut ? whyCut(tokens, tokensAsked, serversLimit) : "";
    const speed = `${tokens} ${tokens === 1 ? "token" : "tokens"} in ${seconds.toFixed(1)} s`;
    if (!isChat.checked) say(isCut ? `${speed}. ${remark}` : speed);
    else if (conversation.end(remark)) say(speed);
    else say(`The model's reply was empty, so your message is back in the box. ${remark}`, "bad");
  }

  function showFailure(error) {
    conversation.end("Interrupted.");
    if (!isTooLong(error)) return say(error.message, "bad");
    if (!isChat.checked || !conversation.remembered.length) {
      if (isChat.checked) conversation.rememberAll(); // the older turns were not to blame
      return say("This text is longer than the model can read. Shorten it.", "bad");
    }
    say("The conversation is longer than the model can read. Forget older turns, or start a new conversation.", "bad");
    forget.hidden = false;
  }

  async function send() {
    if (stopping) return say("The model is still writing. Wait, or press Stop.");
    if (isChat.checked && !prompt.value.trim()) return say("Type a message first.");
    const given = Object.entries(fields).filter(([, input]) => input.value !== "");
    const numbers = Object.fromEntries(given.map(([name, input]) => [name, input.valueAsNumber]));
    const [asked, onText] = isChat.checked ? beginReply() : beginCompletion();
    stopping = new AbortController();
    const [stopped, started] = [AbortSignal.any([signal, stopping.signal]), performance.now()];
    say("");
    showControls();
    form.scrollIntoView({ block: "nearest" });
    const showResult = await complete({ model, ...asked, ...numbers }, onText, stopped).then(
      (result) => () => showEnd(result, numbers.max_tokens, (performance.now() - started) / 1000),
      (error) => () => showFailure(error),
    );
    if (stopped.aborted) return; // `stop` has tidied up, and another request may be under way
    stopping = null;
    showResult();
    showControls();
  }

  function onsubmit(event) {
    event.preventDefault();
    send();
  }

  const settings = [
    element("label", "Tokens", fields.max_tokens),
    element("label", "Temperature", fields.temperature),
    element("label", "Tokens/s", fields.tokens_per_second),
  ];
  const controls = element("div.row", button, again, chatChoice, settings);
  const status = element("div.row.outcome", outcome, forget);
  const form = element("form.card.stack.prompt", { onsubmit }, conversation.node, prompt, status, controls, output);
  prompt.addEventListener("keydown", (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit());
  const note = element("span.muted", { hidden: "" }, "The server has closed. ", element("code", "ssmjax serve RUN"), " serves the model again.");
  const offer = (isOpen) => {
    note.hidden = isOpen;
    button.disabled = forget.disabled = prompt.disabled = !isOpen;
    // The page reports a server that does not answer, and its next update asks again.
    if (isOpen) suiting ??= suitModel().catch(() => (suiting = null));
  };
  showControls();
  offer(true);
  return { node: element("section.stack", element("div.row", element("h2", "Prompt the model"), note), form), offer };
}

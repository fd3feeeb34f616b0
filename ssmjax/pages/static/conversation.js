// A conversation: what the model is sent, what the page shows, and what the tab keeps across a reload.

import { element, fill, keepingEnd, scrollToEnd } from "./dom.js";

const isExchange = (it) => typeof it?.said === "string" && typeof it.reply === "string";
const joined = (...texts) => texts.filter(Boolean).join("\n");

export class Conversation {
  node = element("div.sample.scroll", { id: "conversation", role: "log", "aria-label": "Conversation", tabindex: 0, hidden: "" });
  #exchanges = [];
  #open = null; // the exchange whose reply is being written
  #replyText = null;
  #isShown = false;
  #key;
  #draft;

  /** `draft` is the field that holds the next message. */
  constructor(identity, draft, signal) {
    [this.#key, this.#draft] = [`ssmjax conversation ${identity}`, draft];
    try {
      const kept = JSON.parse(sessionStorage.getItem(this.#key));
      [this.#exchanges, draft.value] = [kept.exchanges.filter(isExchange), kept.draft];
    } catch {
      // Nothing was kept, or the browser allows no storage.
    }
    const save = () => this.#save();
    addEventListener("pagehide", save, { signal });
    document.addEventListener("visibilitychange", save, { signal }); // a phone discards a hidden tab without warning
    signal.addEventListener("abort", save);
  }

  /** The finished exchanges that the model still reads. */
  get remembered() {
    return this.#exchanges.filter((it) => !it.isForgotten && it !== this.#open);
  }

  show(isShown) {
    this.#isShown = isShown;
    this.#draw();
    scrollToEnd(this.node);
  }

  /** Takes the draft as the next message, and returns all the messages to send. */
  begin() {
    // Until `end` says otherwise, so that a reply which a reload cuts off does not look finished.
    this.#open = { said: this.#draft.value, reply: "", remark: "Interrupted." };
    this.#exchanges.push(this.#open);
    this.#draft.value = "";
    this.show(true);
    const earlier = this.remembered.flatMap(({ said, reply }) => [{ role: "user", content: said }, { role: "assistant", content: reply }]);
    return [...earlier, { role: "user", content: this.#open.said }];
  }

  append(text) {
    this.#open.reply += text;
    keepingEnd(this.node, () => this.#replyText.appendData(text));
  }

  /** Returns whether there was a reply to keep. */
  end(remark) {
    if (!this.#open) return false;
    const wasAnswered = !this.#unanswered();
    this.#open.remark = remark;
    const { exchanges, draft } = this.#settled();
    if (!wasAnswered) this.#draft.value = draft;
    [this.#exchanges, this.#open] = [exchanges, null];
    keepingEnd(this.node, () => this.#draw());
    this.#save();
    return wasAnswered;
  }

  /** Half, because one exchange would make room for little more than one. They stay on the page. */
  forgetOlderHalf() {
    const { remembered } = this;
    for (const exchange of remembered.slice(0, Math.ceil(remembered.length / 2))) exchange.isForgotten = true;
    this.#draw();
  }

  rememberAll() {
    for (const exchange of this.#exchanges) exchange.isForgotten = false;
    this.#draw();
  }

  clear() {
    [this.#exchanges, this.#open] = [[], null];
    this.#draw();
    this.#save();
  }

  #unanswered() {
    return this.#open?.reply.trim() === "" ? this.#open : null;
  }

  /** An empty reply would teach the model to give more of them, so its message goes back to being a draft. */
  #settled() {
    const unanswered = this.#unanswered();
    return { exchanges: this.#exchanges.filter((it) => it !== unanswered), draft: joined(unanswered?.said, this.#draft.value) };
  }

  #save() {
    try {
      sessionStorage.setItem(this.#key, JSON.stringify(this.#settled()));
    } catch {
      // Without storage, the conversation lasts as long as the page.
    }
  }

  #draw() {
    const lastForgotten = this.#exchanges.findLast((it) => it.isForgotten);
    const parts = this.#exchanges.map((exchange) => {
      const { said, reply, remark, isForgotten } = exchange;
      const turn = isForgotten ? "pre.turn.forgotten" : "pre.turn";
      return [
        element(turn, element("b", said)),
        element(turn, reply),
        exchange !== this.#open && remark ? element("small.remark", [remark]) : null,
        exchange === lastForgotten && element("small.boundary", "The model no longer reads the turns above."),
      ];
    });
    fill(this.node, parts);
    if (this.#open) {
      const turn = this.node.lastChild;
      this.#replyText = turn.firstChild ?? turn.appendChild(new Text());
    }
    this.node.hidden = !this.#isShown || this.#exchanges.length === 0;
    this.node.ariaBusy = Boolean(this.#open); // or a screen reader would announce each token
  }
}

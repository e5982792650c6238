// The message box. Its author changes to the customer only when the operator chooses that.

import { generateId } from "./api.js";
import { CommandSender } from "./command.js";
import { createActionButton, createOptions, h, setEnabled, setText } from "./dom.js";
import { loadValue, saveValue } from "./storage.js";

/** @typedef {"operator" | "customer"} Author */

/**
 * @typedef {object} Draft
 * @property {string} text
 * @property {Author | null} author null until the session has loaded.
 * @property {string} [requestId] The latest request by which a person held the session.
 * @property {{text: string, author: Author | null, id: string}} [attempt] A message that the server did not confirm.
 *   Sending it again reuses its id, so that it is stored once.
 */

export class Composer {
  #session;
  #sender;
  /** @type {Draft} */
  #draft;
  #input = h("textarea", { id: "text", rows: 1, "aria-label": "Message", dir: "auto" });
  #operatorOption = h("input", { type: "radio", name: "author" });
  #customerOption = h("input", { type: "radio", name: "author" });
  #sendButton = createActionButton("", () => this.#sendMessage(), { class: "primary" });
  #target = h("select", { "aria-label": "Hand to" });
  #handOnButton = createActionButton("Hand on", () => this.#handOn());
  #closeButton = createActionButton("Close", () => this.#transfer({ exit: "END" }));
  #answerButton = createActionButton("Answer the agent", () => this.#answerAgent());

  /** @param {import("./session.js").SessionModel} session @param {TeamInfo} team */
  constructor(session, team) {
    this.#session = session;
    this.#sender = new CommandSender(session, () => this.render());
    this.#draft = loadValue(["draft", session.id], { text: "", author: null });
    this.#input.value = this.#draft.text;
    this.#input.oninput = () => this.#updateDraft({ text: this.#input.value });
    this.#input.onkeydown = (event) => this.#handleKey(event);
    this.#operatorOption.onchange = () => this.selectOperator();
    this.#customerOption.onchange = () => this.#updateDraft({ author: "customer" });
    const memberNames = team.members.map(({ name }) => name);
    this.#target.append(h("option", { value: "" }, "Hand to…"), ...createOptions(memberNames));
    const hasHuman = team.members.some(({ kind }) => kind === "human");
    const authors = h(
      "div",
      { class: "row", role: "radiogroup", "aria-label": "Author" },
      hasHuman && h("label", {}, this.#operatorOption, `Reply as ${team.operator}`),
      h("label", { class: "as-customer" }, this.#customerOption, "Write as the customer"),
    );
    const buttons = [this.#target, this.#handOnButton, this.#closeButton, this.#answerButton];
    const handoffs = h("div", { class: "row handoffs" }, buttons);
    const box = h("div", { class: "row" }, this.#input, this.#sendButton);
    this.element = h("div", { id: "composer" }, this.#sender.element, hasHuman && handoffs, authors, box);
  }

  selectOperator() {
    this.#updateDraft({ author: "operator" });
    this.#sender.showMessage("");
  }

  focus() {
    this.#input.focus();
  }

  render() {
    const { presence, humanRequest, now } = this.#session;
    this.element.hidden = !["stored", "new", "gone"].includes(presence);
    if (!this.element.hidden) this.#chooseAuthor();
    const isCustomer = this.#draft.author === "customer";
    const isActive = presence !== "gone" && !this.#sender.isPending;
    this.#operatorOption.checked = !isCustomer;
    this.#customerOption.checked = isCustomer;
    this.#input.placeholder = isCustomer ? "As the customer: the agent acts on it" : "Your reply to the customer";
    this.element.classList.toggle("customer", isCustomer);
    this.element.classList.toggle("held", Boolean(humanRequest));
    setText(this.#sendButton, isCustomer ? "Send as customer" : "Send");
    setEnabled(this.#sendButton, isActive);
    for (const button of [this.#handOnButton, this.#closeButton, this.#answerButton]) {
      setEnabled(button, isActive && humanRequest);
    }
    for (const option of this.#target.options) option.disabled = option.value === humanRequest?.agent;
    this.#closeButton.hidden = Boolean(now.delegated);
    this.#answerButton.hidden = !now.delegated;
    this.#sender.render();
  }

  /** A session that a person holds or has held opens as the operator. Text that is typed keeps its author. */
  #chooseAuthor() {
    const draft = this.#draft;
    const requests = [...this.#session.requests.values()];
    const requestId = requests.findLast(({ opened }) => opened.kind === "human")?.opened.request_id;
    const isNewRequest = requestId !== undefined && requestId !== draft.requestId;
    if (isNewRequest && !(draft.text && draft.author)) draft.author = "operator";
    draft.author ??= "customer";
    draft.requestId = requestId;
  }

  /** @param {Partial<Draft>} changes */
  #updateDraft(changes) {
    this.#draft = { ...this.#draft, ...changes };
    saveValue(["draft", this.#session.id], this.#draft);
    this.render();
  }

  /** Whatever was typed after `text` stays. @param {string} text */
  #removeSentText(text) {
    if (this.#input.value.startsWith(text)) this.#input.value = this.#input.value.slice(text.length);
    this.#updateDraft({ text: this.#input.value, attempt: undefined });
  }

  /** @param {KeyboardEvent} event */
  #handleKey(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    this.#sendButton.click();
  }

  async #sendMessage() {
    const session = this.#session;
    const { text, author, attempt, requestId } = this.#draft;
    if (!text.trim()) return;
    const isRepeat = attempt?.text === text && attempt.author === author;
    if (author === "operator" && !session.humanRequest && !isRepeat) {
      this.#sender.showMessage("Not sent: no person holds this session now. Take it over to reply.");
      return;
    }
    const id = isRepeat ? attempt.id : generateId();
    this.#updateDraft({ attempt: { text, author, id } });
    const body = { ...session.reference, text, message_id: id };
    const describeOutcome = () => {
      const isStored = session.hasMessage(id);
      return isStored
        ? "The message was sent, and will not be sent twice."
        : "The message is not stored. Send it again.";
    };
    const isSent = await this.#sender.send(
      author === "customer"
        ? { name: "message", body, describeOutcome }
        : { name: "say", body: { ...body, request_id: requestId ?? "" }, describeOutcome },
    );
    if (isSent) this.#removeSentText(text);
  }

  #handOn() {
    if (this.#target.value) return this.#transfer({ target: this.#target.value });
    return this.#sender.showMessage("Choose the member to hand the session to.");
  }

  async #answerAgent() {
    const { text } = this.#draft;
    if (!text.trim()) this.#sender.showMessage("Write your answer for the waiting agent in the message box first.");
    else if (await this.#transfer({ exit: "PARENT", note: text })) this.#removeSentText(text);
  }

  /** @param {object} handoff */
  #transfer(handoff) {
    const session = this.#session;
    const requestId = this.#draft.requestId ?? "";
    return this.#sender.send({
      name: "transfer",
      body: { ...session.reference, request_id: requestId, ...handoff },
      describeOutcome: () =>
        session.requests.get(requestId)?.resolved ? "The session was handed on." : "Nothing changed.",
    });
  }
}

// The controls under a customer's message: edit and retry it, or fork the session before it.

import { generateId } from "./api.js";
import { CommandSender } from "./command.js";
import { createActionButton, createButton, h, setEnabled } from "./dom.js";
import { createForkButton } from "./fork.js";
import { loadValue, saveValue } from "./storage.js";

const WARNING =
  "This turn and all later ones are withdrawn, and their requests cancelled. What tools did is not undone.";

export class MessageEditor {
  #session;
  #event;
  #sender;
  #storagePath;
  /** null while the editor is closed. @type {{text: string, id: string} | null} */
  #draft;
  #links;
  #editor;
  #input = h("textarea", { rows: 1, "aria-label": "Edited message", dir: "auto" });
  #editButton = createButton("Edit and retry", () => this.#openEditor(), { class: "link" });
  #retryButton = createActionButton("Retry as customer", () => this.#retry(), { class: "primary" });

  /**
   * @param {import("./session.js").SessionModel} session @param {StoredEvent} event
   * @param {import("./session-view.js").OpenSession} openSession
   */
  constructor(session, event, openSession) {
    this.#session = session;
    this.#event = event;
    this.#sender = new CommandSender(session, () => this.render());
    this.#storagePath = ["edit", session.id, String(event.time)];
    this.#draft = loadValue(this.#storagePath, /** @type {{text: string, id: string} | null} */ (null));
    this.#input.value = this.#draft?.text ?? "";
    this.#input.oninput = () => this.#setText(this.#input.value);
    const isPlainText = typeof event.content === "string";
    const forkButton = createForkButton(session, this.#sender, openSession, event.seq);
    this.#links = h("div", { class: "row message-links" }, isPlainText && this.#editButton, forkButton);
    const buttons = h(
      "div",
      { class: "row" },
      this.#retryButton,
      createButton("Cancel", () => this.#closeEditor()),
    );
    this.#editor = h("div", { class: "card editor" }, this.#input, h("p", { class: "dim" }, WARNING), buttons);
    this.element = h("div", {}, this.#links, this.#editor, this.#sender.element);
  }

  render() {
    const isStored = this.#session.presence === "stored";
    this.#links.classList.toggle("unavailable", !isStored || this.#session.withdrawnSeqs.has(this.#event.seq));
    this.#editor.hidden = !this.#draft;
    setEnabled(this.#retryButton, isStored && !this.#sender.isPending);
    this.#sender.render();
  }

  /** @param {string | null} text */
  #setText(text) {
    this.#draft = text === null ? null : { text, id: generateId() };
    saveValue(this.#storagePath, this.#draft);
    this.render();
  }

  #openEditor() {
    if (!this.#draft) {
      this.#input.value = String(this.#event.content);
      this.#setText(this.#input.value);
    }
    this.#input.focus();
  }

  #closeEditor() {
    this.#setText(null);
    this.#editButton.focus();
  }

  async #retry() {
    if (!this.#draft) return;
    const session = this.#session;
    const { text, id } = this.#draft;
    const body = { ...session.reference, seq: this.#event.seq, seen_seq: session.events.length, text, message_id: id };
    const describeOutcome = () => (session.hasMessage(id) ? "The message was sent." : "The message is not stored.");
    if (await this.#sender.send({ name: "retry", body, describeOutcome })) this.#setText(null);
  }
}

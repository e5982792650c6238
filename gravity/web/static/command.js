// Sends a view's commands one at a time, and says what became of the latest.

import { callApi, isOutcomeUnknown } from "./api.js";
import { h, setText } from "./dom.js";
import { formatError } from "./format.js";

/**
 * @typedef {object} Command
 * @property {keyof Responses} name
 * @property {object} body
 * @property {() => string} describeOutcome After a lost response, what the reloaded session says happened.
 */

export class CommandSender {
  isPending = false;
  element = h("p", { class: "feedback", role: "alert" });
  #session;
  #onChange;
  #message = "";
  /** @type {{command: Command, afterLoadNumber: number} | null} */
  #lostResponse = null;

  /** @param {import("./session.js").SessionModel} session @param {() => void} onChange */
  constructor(session, onChange) {
    this.#session = session;
    this.#onChange = onChange;
  }

  /** Resolves to whether the server confirmed the command. @param {Command} command */
  async send(command) {
    if (this.isPending) return false;
    this.isPending = true;
    this.showMessage("");
    let isConfirmed = false;
    try {
      await callApi(command.name, command.body);
      isConfirmed = true;
    } catch (error) {
      this.#message = formatError(error);
      if (isOutcomeUnknown(error)) this.#lostResponse = { command, afterLoadNumber: this.#session.startedLoadCount };
    }
    await this.#session.load().catch(() => {}); // the connection reports a server that is down, and loads again
    this.isPending = false;
    this.#onChange();
    return isConfirmed;
  }

  /** The server's reason for refusing the latest command. */
  get refusal() {
    return this.#lostResponse ? "" : this.#message;
  }

  /** @param {string} message */
  showMessage(message) {
    this.#message = message;
    this.#lostResponse = null;
    this.#onChange();
  }

  render() {
    const lost = this.#lostResponse;
    let text = this.#message;
    if (lost && this.#session.completedLoadNumber > lost.afterLoadNumber) {
      text = `The server did not confirm this. ${lost.command.describeOutcome()}`;
    } else if (lost) {
      text = `${this.#message} It is not known yet whether this took effect. The page checks once the server is back.`;
    }
    setText(this.element, text);
  }
}

// The session's title, status and controls. Each button keeps its position, and is disabled where it does not apply.

import { CommandSender } from "./command.js";
import { createActionButton, createOptions, h, setEnabled, setText } from "./dom.js";
import { createForkButton } from "./fork.js";

/** @typedef {{onTakeOver: () => void, openSession: import("./session-view.js").OpenSession}} ToolbarListeners */

export class Toolbar {
  #session;
  #listeners;
  #sender;
  /** Stop has a sender of its own, so that it works while another command waits for the turn. */
  #stopSender;
  #forkButton;
  #status = h("span", { id: "status", role: "status" });
  #human = h("select", { "aria-label": "Take over as" });
  #takeOverButton = createActionButton("Take over", () => this.#takeOver());
  #stopButton = createActionButton("Stop", () => this.#stopTurn());
  #resumeButton = createActionButton("Resume", () => this.#resumeTurn());

  /** @param {import("./session.js").SessionModel} session @param {TeamInfo} team @param {ToolbarListeners} listeners */
  constructor(session, team, listeners) {
    this.#session = session;
    this.#listeners = listeners;
    this.#sender = new CommandSender(session, () => this.render());
    this.#stopSender = new CommandSender(session, () => this.render());
    this.#forkButton = createForkButton(session, this.#sender, listeners.openSession, null);
    const humanNames = team.members.filter(({ kind }) => kind === "human").map(({ name }) => name);
    this.#human.append(...createOptions(humanNames));
    const controls = h(
      "div",
      { id: "controls", class: "row" },
      this.#stopButton,
      this.#resumeButton,
      this.#forkButton,
      humanNames.length > 1 && this.#human,
      humanNames.length > 0 && this.#takeOverButton,
    );
    const title = h("h2", { id: "title", class: "truncate", title: session.id }, h("bdi", {}, session.id));
    const bar = h("div", { class: "bar" }, h("div", { class: "row heading" }, title, this.#status), controls);
    this.element = h("div", {}, bar, this.#sender.element, this.#stopSender.element);
  }

  render() {
    const { status, presence, humanRequest, isResumable } = this.#session;
    const isActive = presence === "stored" && !this.#sender.isPending;
    setText(this.#status, status);
    this.#status.className = `tag ${status}`;
    setEnabled(this.#stopButton, ["running", "retrying"].includes(status) && !this.#stopSender.isPending);
    setEnabled(this.#resumeButton, isActive && isResumable);
    setEnabled(this.#forkButton, isActive);
    setEnabled(this.#takeOverButton, isActive && !humanRequest);
    this.#sender.render();
    this.#stopSender.render();
  }

  /** @param {CommandSender} sender @param {keyof Responses} name @param {object} fields */
  #sendCommand(sender, name, fields) {
    const body = { ...this.#session.reference, ...fields };
    return sender.send({ name, body, describeOutcome: () => `The session is ${this.#session.status}.` });
  }

  #takeOver() {
    this.#listeners.onTakeOver();
    return this.#sendCommand(this.#sender, "transfer", { target: this.#human.value });
  }

  #stopTurn() {
    return this.#sendCommand(this.#stopSender, "stop", { seen_seq: this.#session.events.length });
  }

  #resumeTurn() {
    return this.#sendCommand(this.#sender, "resume", {});
  }
}

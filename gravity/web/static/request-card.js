// The card of one request. It stays in its position once the request is closed, with the outcome and who decided.

import { CommandSender } from "./command.js";
import { createActionButton, createCaption, h, setEnabled, setText } from "./dom.js";
import { SchemaForm } from "./form.js";
import { capitalize, formatActor, formatTime, formatValue } from "./format.js";
import { isObject } from "./json.js";
import { loadValue, saveValue } from "./storage.js";

/** @typedef {import("./session.js").SessionModel} SessionModel */
/** @typedef {import("./session.js").RequestState} RequestState */

/** @param {SessionModel} session @param {RequestState} request */
function describeOutcome(session, { opened, resolved }) {
  if (!resolved) return session.presence === "stored" ? "" : "This request can no longer be decided here.";
  const isHumanDone = opened.kind === "human" && resolved.outcome === "answered";
  const outcome = isHumanDone ? "Ended" : capitalize(resolved.outcome ?? "");
  const edits = resolved.outcome === "approved" && resolved.value != null ? " with edits" : "";
  const reason = resolved.outcome === "denied" && resolved.value ? `: ${resolved.value}` : "";
  return `${outcome}${edits}${formatActor(resolved)} at ${formatTime(resolved.time)}${reason}`;
}

/** @param {RequestState} request @param {string} title @param {import("./dom.js").Children} children */
function createCard({ opened }, title, ...children) {
  const attributes = { class: "card request", "data-request": opened.request_id ?? "", tabindex: -1 };
  const expiry = opened.expires_at && createCaption(`Expires ${new Date(opened.expires_at * 1000).toLocaleString()}`);
  return h("section", { ...attributes, "aria-label": title }, h("h3", {}, title), expiry, ...children);
}

/** The card of a request that has no form: a person holds the session, or a tool waits for a signal. */
export class NoticeCard {
  #session;
  #request;
  #outcome = h("p", { class: "outcome", role: "status" });

  /** @param {SessionModel} session @param {RequestState} request */
  constructor(session, request) {
    this.#session = session;
    this.#request = request;
    const { kind, agent, signal, args } = request.opened;
    const title = kind === "human" ? `With ${agent}` : `${agent} waits for the signal ${signal}`;
    const hasArgs = Object.keys(args ?? {}).length > 0;
    this.element = createCard(request, title, hasArgs && h("pre", { dir: "auto" }, formatValue(args)), this.#outcome);
  }

  render() {
    const outcome = describeOutcome(this.#session, this.#request);
    const advice = this.#request.opened.kind === "human" ? "Reply below, then hand it on or close it." : "";
    setText(this.#outcome, outcome || advice);
    this.element.classList.toggle("open", !outcome);
  }
}

/** The card of an approval or a question. */
export class DecisionCard {
  #session;
  #request;
  #isApproval;
  #sender;
  #form;
  #storagePath;
  /** @type {{edits: import("./form.js").Edits, reason: string}} */
  #draft;
  #showsStoredValue = false;
  #outcome = h("p", { class: "outcome", role: "status" });
  #reason = h("input", { "aria-label": "Reason", placeholder: "Reason, if you deny", dir: "auto" });
  #acceptButton = createActionButton("", () => this.#accept(), { class: "primary" });
  #denyButton = createActionButton("Deny", () =>
    this.#decide({ decision: "deny", reason: this.#reason.value || null }),
  );

  /** @param {SessionModel} session @param {RequestState} request */
  constructor(session, request) {
    const { opened } = request;
    this.#session = session;
    this.#request = request;
    this.#isApproval = opened.kind === "approval";
    this.#sender = new CommandSender(session, () => this.render());
    this.#storagePath = ["request", session.id, opened.request_id ?? ""];
    this.#draft = loadValue(this.#storagePath, { edits: {}, reason: "" });
    this.#form = this.#createForm(undefined, this.#draft.edits);
    this.#reason.value = this.#draft.reason;
    this.#reason.oninput = () => this.#saveDraft();
    this.element = createCard(
      request,
      this.#isApproval ? `Approval for ${opened.tool}` : `${opened.agent} asks`,
      h("p", { class: "text" }, String(opened.message)),
      this.#form.element,
      h("div", { class: "row" }, this.#acceptButton, this.#denyButton, this.#reason),
      h("div", { class: "result" }, this.#outcome, this.#sender.element),
    );
  }

  render() {
    if (this.#request.resolved && !this.#showsStoredValue) this.#showStoredValue(this.#request.resolved);
    const outcome = describeOutcome(this.#session, this.#request);
    const isActive = !outcome && !this.#sender.isPending;
    const approveLabel = this.#form.isEdited ? "Approve with edits" : "Approve";
    setText(this.#acceptButton, this.#isApproval ? approveLabel : "Answer");
    setText(this.#outcome, outcome);
    setEnabled(this.#acceptButton, isActive);
    setEnabled(this.#denyButton, isActive);
    this.#form.element.disabled = Boolean(outcome);
    this.#reason.disabled = Boolean(outcome);
    this.element.classList.toggle("open", !outcome);
    this.#sender.render();
  }

  /** @param {unknown} value By default the call's arguments, or no answer. @param {import("./form.js").Edits} edits */
  #createForm(value, edits) {
    const { schema, args } = this.#request.opened;
    const saveDraft = () => this.#saveDraft();
    if (this.#isApproval) return new SchemaForm("Arguments", schema ?? {}, value ?? args ?? {}, edits, saveDraft);
    return new SchemaForm("Answer", schema ?? { type: "string" }, value, edits, saveDraft);
  }

  /** Replace this operator's edits with what was decided, which may be a colleague's. @param {StoredEvent} resolved */
  #showStoredValue({ outcome, value }) {
    const form = this.#createForm(outcome === "denied" ? undefined : (value ?? undefined), {});
    this.#form.element.replaceWith(form.element);
    this.#form = form;
    this.#reason.value = "";
    this.#showsStoredValue = true;
    saveValue(this.#storagePath, null);
  }

  #saveDraft() {
    this.#draft.reason = this.#reason.value;
    saveValue(this.#storagePath, this.#draft);
    this.render();
  }

  #accept() {
    if (this.#isApproval && !this.#form.isEdited) return this.#decide({ decision: "approve" });
    const value = this.#form.readValue();
    if (value === undefined) return this.#sender.showMessage("");
    if (!this.#isApproval) return this.#decide({ decision: "answer", value });
    if (!isObject(value)) return this.#sender.showMessage("The arguments must be a JSON object.");
    return this.#decide({ decision: "approve", args: value });
  }

  /** @param {object} decision */
  async #decide(decision) {
    await this.#sender.send({
      name: "decide",
      body: { id: this.#request.opened.request_id, ...decision },
      describeOutcome: () => (this.#request.resolved ? "It is decided, as shown." : "Nothing was decided."),
    });
    if (this.#form.showErrors(this.#sender.refusal)) this.#sender.showMessage("The request is still open.");
  }
}

// The panels beside the timeline: what an agent is shown, usage, and the state.

import { callApi, serializeLoads } from "./api.js";
import { createButton, createCaption, createOptions, createPlaceholder, h, setChildren, setText } from "./dom.js";
import { formatError, formatValue } from "./format.js";

/** @typedef {import("./session.js").SessionModel} SessionModel */
/** @typedef {import("./dom.js").Children} Children */

const MAX_VIEW_MESSAGES = 600;
const USAGE_COLUMNS = ["Agent and model", "Calls", "Tokens in", "Out", "Cached", "Reasoning", "Cost"];
const COST_FORMAT = new Intl.NumberFormat("en-US", { style: "currency", currency: "USD", maximumFractionDigits: 6 });

/** @param {string} label @param {Children} children */
function createPanel(label, ...children) {
  return h("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label }, ...children);
}

/**
 * A function that fills `element` from the server whenever `getKey()` has changed, and drops outdated responses.
 * @param {HTMLElement} element @param {() => string} getKey @param {() => Promise<Children>} loadChildren
 */
function createLoader(element, getKey, loadChildren) {
  /** @type {string | null} */
  let loadedKey = null;
  return serializeLoads(async () => {
    const key = getKey();
    if (key === loadedKey) return;
    try {
      const children = await loadChildren();
      if (key !== getKey()) return;
      setChildren(element, ...children);
      loadedKey = key;
    } catch (error) {
      setChildren(element, createPlaceholder(formatError(error)));
      loadedKey = null;
    }
  });
}

/** @param {string} title @param {unknown[]} values */
function createCard(title, ...values) {
  const blocks = values.filter(Boolean).map((value) => h("pre", { dir: "auto" }, formatValue(value)));
  return h("div", { class: "card" }, createCaption(title), blocks);
}

/** @param {ModelMessage} message */
function createMessageCard({ role, content, tool_calls: calls = [] }) {
  return createCard(role, content, ...calls.map((call) => `${call.function.name}(${call.function.arguments})`));
}

/** @param {string[]} computedInputs */
function describeRebuild(computedInputs) {
  const method = "Rebuilt from the journal, with today's instructions and tools, and before any middleware.";
  if (!computedInputs.length) return method;
  return `${method} This agent computes its ${computedInputs.join(" and ")} in code, so that cannot be rebuilt exactly.`;
}

export class ViewPanel {
  #session;
  #agent = h("select", { "aria-label": "Agent" });
  #caption = h("span", { class: "dim" });
  #nowButton = createButton("Show as of now", () => this.#showCurrentView());
  #body = h("div");
  #hasSelectedAgent = false;
  /** The model call to show; null for the view as of now. @type {StoredEvent | null} */
  #call = null;
  #load = createLoader(
    this.#body,
    () => JSON.stringify(this.#call?.seq ?? [this.#agent.value, this.#session.events.length]),
    () => this.#loadView(),
  );

  /** @param {SessionModel} session @param {TeamInfo} team */
  constructor(session, team) {
    this.#session = session;
    this.#agent.append(...createOptions(team.members.filter(({ kind }) => kind === "agent").map(({ name }) => name)));
    this.#agent.onchange = () => this.#showCurrentView();
    const heading = h("div", { class: "row" }, this.#agent, this.#caption, this.#nowButton);
    this.element = createPanel("Agent's view", heading, this.#body);
  }

  /** @param {StoredEvent} call */
  selectCall(call) {
    if (call === this.#call) return;
    this.#call = call;
    this.#agent.value = call.agent;
    this.#hasSelectedAgent = true;
    setChildren(this.#body);
  }

  render() {
    const lastCall = this.#session.events.findLast(({ type }) => type === "model_finished");
    if (lastCall && !this.#hasSelectedAgent) this.#agent.value = lastCall.agent;
    setText(this.#caption, this.#call ? `was shown this at event ${this.#call.seq}` : "would be shown this now");
    this.#nowButton.hidden = !this.#call;
    this.#load();
  }

  #showCurrentView() {
    this.#call = null;
    this.#hasSelectedAgent = true;
    this.render();
  }

  /** @returns {Promise<Children>} */
  async #loadView() {
    const call = this.#call;
    const query = call ? { agent: call.agent, at: call.seq - 1, branch: call.branch } : { agent: this.#agent.value };
    if (!query.agent) return [createPlaceholder("No such member has a model.")];
    const { messages, tools, computed } = await callApi("view", { ...this.#session.reference, ...query });
    const omittedCount = Math.max(messages.length - MAX_VIEW_MESSAGES, 0);
    return [
      call && createPlaceholder(describeRebuild(computed)),
      omittedCount > 0 && createPlaceholder(`${omittedCount} messages after the first are omitted here.`),
      messages.toSpliced(1, omittedCount).map(createMessageCard),
      tools.map(({ function: tool }) =>
        createCard(`offered tool: ${tool.name}`, tool.description, JSON.stringify(tool.parameters)),
      ),
    ];
  }
}

/** @param {"th" | "td"} cellTag @param {string[]} texts */
function createTableRow(cellTag, texts) {
  const cells = texts.map((text) => h(cellTag, {}, text));
  return h("tr", {}, cells);
}

/** @param {Responses["usage"][number]} row */
function createUsageRow({ name, calls, tokens, cost }) {
  const counts = [calls, ...tokens].map((count) => count?.toLocaleString() ?? "–");
  return createTableRow("td", [name, ...counts, cost === null ? "unknown" : COST_FORMAT.format(cost)]);
}

/** @param {SessionModel} session @returns {import("./dom.js").Row} */
export function createUsagePanel(session) {
  const element = createPanel("Usage");
  const loadUsage = async () => {
    const rows = await callApi("usage", session.reference);
    const { calls, unreported } = rows[rows.length - 1];
    if (!calls) return [createPlaceholder("No model has been called.")];
    const table = h("table", {}, createTableRow("th", USAGE_COLUMNS), rows.map(createUsageRow));
    return [table, unreported > 0 && createCaption(`${unreported} of ${calls} calls reported no usage.`)];
  };
  const getLastCallSeq = () => String(session.events.findLast(({ type }) => type === "model_finished")?.seq);
  return { element, render: createLoader(element, getLastCallSeq, loadUsage) };
}

/** @param {SessionModel} session @returns {import("./dom.js").Row} */
export function createStatePanel(session) {
  const body = h("pre");
  const render = () => {
    const { state } = session.now;
    setText(body, Object.keys(state).length ? formatValue(state) : "The state is empty.");
  };
  return { element: createPanel("State", body), render };
}

// A session's events, one row for each.

import { createButton, createCaption, h, setChildren, setText } from "./dom.js";
import { EventList } from "./event-list.js";
import { capitalize, formatActor, formatLocation, formatTime, formatValue } from "./format.js";

const MAX_DETAIL_LENGTH = 300;
/** @type {Record<string, string>} */
const REQUEST_TITLES = {
  approval: "Needs approval",
  ask: "Asks",
  human: "Waits for a person",
  signal: "Waits for a signal",
};

/** @typedef {{title: string, detail?: unknown}} Summary */

/** The main event types. The others are shown on request. @type {Record<string, (event: StoredEvent) => Summary | undefined>} */
const SUMMARIZERS = {
  user_message: (event) => ({ title: "Message", detail: event.transcript.at(-1)?.text }),
  agent_message: (event) => ({ title: `Said${formatActor(event)}`, detail: event.content }),
  model_finished({ kind = "", calls = [], correction, content }) {
    const detail = kind === "calls" ? calls.map((call) => call.tool).join(", ") : (correction ?? content);
    return { title: capitalize(kind), detail };
  },
  tool_started: (event) => ({ title: event.tool ?? "", detail: event.args }),
  tool_finished(event) {
    if (event.handoff) return undefined;
    const title = event.status === "ok" ? "Result" : `${event.tool}: ${event.status}`;
    return { title, detail: `${event.result}${formatLocation(event)}` };
  },
  handoff_started(event) {
    return { title: `${event.returned ? "↩" : "→"} ${event.target}${formatActor(event)}`, detail: event.payload };
  },
  handoff_rejected: (event) => ({ title: `Not to ${event.target}`, detail: event.reason }),
  parallel_started: () => ({ title: "Branches start" }),
  parallel_joined: () => ({ title: "Branches join" }),
  request_opened: (event) => ({ title: REQUEST_TITLES[event.kind ?? ""], detail: event.message || event.tool }),
  request_resolved: (event) => ({ title: `Request ${event.outcome}${formatActor(event)}`, detail: event.value }),
  signal_received: (event) => ({ title: `Signal ${event.signal}`, detail: event.data }),
  prompt_scheduled: (event) => ({ title: "Prompt scheduled", detail: event.text }),
  prompt_fired: (event) => ({ title: "Prompt", detail: event.text }),
  state_changed(event) {
    return { title: "State", detail: event.refused ?? (event.patch ? [event.changes, event.patch] : event.changes) };
  },
  input_refused: () => ({ title: "Message refused" }),
  rewound: (event) => ({ title: `Rewound to event ${event.message}` }),
  run_failed(event) {
    const title = event.retry_at ? `${event.error}, to be retried` : `${event.error}`;
    return { title, detail: `${event.message}${formatLocation(event)}` };
  },
  run_cancelled: (event) => ({ title: `Cancelled${formatActor(event)}` }),
  custom: (event) => ({ title: event.name ?? "", detail: event.data }),
};

/** @param {StoredEvent} event */
const summarizeEvent = (event) => SUMMARIZERS[event.type]?.(event);

/** @param {unknown} value */
function formatDetail(value) {
  if (value == null) return "";
  return (typeof value === "string" ? value : JSON.stringify(value)).slice(0, MAX_DETAIL_LENGTH);
}

/** @param {StoredEvent} event */
function formatFields({ transcript: _, ...fields }) {
  return formatValue(Object.fromEntries(Object.entries(fields).filter(([, value]) => value != null)));
}

/** @param {StoredEvent} event */
function createSummary(event) {
  const { title, detail } = summarizeEvent(event) ?? { title: event.type };
  const tokens = event.usage && `${event.usage.input_tokens ?? "?"} in, ${event.usage.output_tokens ?? "?"} out`;
  const branch = event.branch && h("span", { class: "tag" }, `branch ${event.branch}`);
  return h(
    "summary",
    {},
    h("time", { class: "dim" }, formatTime(event.time)),
    createCaption(event.type === "user_message" ? "Customer" : event.agent),
    h("span", { class: "truncate" }, branch, h("b", {}, title), h("bdi", {}, formatDetail(detail))),
    createCaption(tokens),
  );
}

export class TimelinePanel {
  #session;
  #showCall;
  #list;
  #showsAllEvents = false;
  #toggle = createButton("", () => this.#toggleEvents(), { class: "centered dim" });

  /** @param {import("./session.js").SessionModel} session @param {(call: StoredEvent) => void} showCall */
  constructor(session, showCall) {
    this.#showCall = showCall;
    this.#session = session;
    this.#list = new EventList({
      id: "timeline",
      label: "Timeline",
      getEvents: () => session.events.filter((event) => this.#showsAllEvents || summarizeEvent(event)),
      createRow: (event) => this.#createRow(event),
      footer: { element: this.#toggle },
    });
    this.element = this.#list.element;
  }

  render() {
    setText(this.#toggle, this.#showsAllEvents ? "Show the main events" : "Show every event");
    this.#list.render();
  }

  #toggleEvents() {
    this.#showsAllEvents = !this.#showsAllEvents;
    this.render();
  }

  /** @param {StoredEvent} event @returns {import("./dom.js").Row} */
  #createRow(event) {
    const body = h("div");
    const element = h("details", { class: `event ${event.type}` }, createSummary(event), body);
    const hasFailed = /failed|rejected|refused/.test(event.type) || (event.status ?? "ok") !== "ok";
    element.classList.toggle("failed", hasFailed);
    const renderBody = () => {
      const isAgentCall = event.type === "model_finished" && event.kind !== "summary";
      const viewButton = isAgentCall && createButton("Show what the agent was shown", () => this.#showCall(event));
      setChildren(body, viewButton, h("pre", {}, formatFields(event)));
    };
    element.addEventListener("toggle", renderBody, { once: true });
    return { element, render: () => element.classList.toggle("withdrawn", this.#session.withdrawnSeqs.has(event.seq)) };
  }
}

// The conversation: messages, request cards, and the replies that models are writing.

import { createCaption, h, KeyedList, setText } from "./dom.js";
import { EventList } from "./event-list.js";
import { formatActor, formatLocation, formatTime, isolateText } from "./format.js";
import { MessageEditor } from "./message-editor.js";
import { DecisionCard, NoticeCard } from "./request-card.js";

/** @typedef {import("./session.js").SessionModel} SessionModel */
/** @typedef {import("./dom.js").Row} Row */

/** For each event type, the note that the conversation shows, if any. @type {Record<string, (event: StoredEvent) => string>} */
const NOTES = {
  handoff_started(event) {
    return event.branch ? "" : `${isolateText(event.agent)} → ${isolateText(event.target ?? "")}${formatActor(event)}`;
  },
  run_cancelled: (event) => (event.ends_turn ? `The turn was stopped${formatActor(event)}.` : ""),
  tool_finished: (event) => (event.location ? `${event.result}${formatLocation(event)}` : ""),
  forked: (event) => `This session is a copy of ${event.source}.`,
  rewound: () => "The messages that are struck through were withdrawn.",
  run_failed(event) {
    const retry = event.retry_at ? ` A worker retries at ${formatTime(event.retry_at)}.` : "";
    const subject = event.ends_turn ? "turn" : "run";
    return `The ${subject} failed: ${event.error}. ${event.message}${formatLocation(event)}${retry}`;
  },
};

/** @param {string | null} author null for the customer. @param {HTMLElement} body */
function createBubble(author, body) {
  return h("div", { class: author === null ? "line user" : "line" }, createCaption(author ?? "Customer"), body);
}

/** @param {HTMLElement} body */
const createReasoning = (body) => h("details", { class: "reasoning dim" }, h("summary", {}, "Reasoning"), body);

/** @param {string} text */
const createText = (text = "") => h("p", { class: "text", dir: "auto" }, text);

/** @param {StoredEvent} event @param {string | null} agent */
function formatAuthor({ by, partial }, agent) {
  if (by) return `${agent} (${by})`;
  return partial ? `${agent}, unfinished` : agent;
}

export class ChatView {
  #session;
  #openSession;
  #list;
  #liveReplies = new KeyedList(h("div", { id: "live" }));

  /** @param {SessionModel} session @param {import("./session-view.js").OpenSession} openSession */
  constructor(session, openSession) {
    this.#openSession = openSession;
    this.#session = session;
    this.#list = new EventList({
      id: "lines",
      label: "Conversation",
      getEvents: () => session.events.filter((event) => this.#isShown(event)),
      createRow: (event) => this.#createRow(event),
      isPinned: (event) => event.type === "request_opened" && !session.requests.get(event.request_id ?? "")?.resolved,
      mayScroll: () => !this.#isOperatorOnCards(),
      footer: { element: this.#liveReplies.element, render: () => this.#renderLiveReplies() },
    });
    this.element = this.#list.element;
  }

  render() {
    this.#list.render();
  }

  /** @param {string} requestId */
  revealRequest(requestId) {
    const card = this.element.querySelector(`[data-request="${CSS.escape(requestId)}"]`);
    if (!(card instanceof HTMLElement)) return;
    this.#list.scrollToRow(card);
    card.focus({ preventScroll: true });
  }

  /** Whether scrolling could move an open card to where the operator is about to click, or away from their typing. */
  #isOperatorOnCards() {
    const isOnCard = this.element.querySelector(".request:hover, .request.open:focus-within") !== null;
    return isOnCard && this.#session.openRequests.some(({ kind }) => kind === "approval" || kind === "ask");
  }

  /** @param {StoredEvent} event */
  #getReasoning(event) {
    return event.reasoning ?? this.#session.liveReasoning.get(event.seq);
  }

  /** @param {StoredEvent} event */
  #isShown(event) {
    const hasContent = event.transcript.length > 0 || event.type === "request_opened";
    return Boolean(hasContent || this.#getReasoning(event) || NOTES[event.type]?.(event));
  }

  /** @param {StoredEvent} event @returns {Row} */
  #createRow(event) {
    const request = event.type === "request_opened" && this.#session.requests.get(event.request_id ?? "");
    if (request) {
      const hasForm = event.kind === "approval" || event.kind === "ask";
      return hasForm ? new DecisionCard(this.#session, request) : new NoticeCard(this.#session, request);
    }
    const note = NOTES[event.type]?.(event);
    const reasoning = this.#getReasoning(event);
    const element = h(
      "div",
      {},
      note && h("p", { class: `aside dim ${event.type}` }, note),
      reasoning && createReasoning(createText(reasoning)),
      event.transcript.map(({ agent, text }) => createBubble(formatAuthor(event, agent), createText(text))),
    );
    const beginsTurn = event.type === "user_message" && !event.same_turn;
    const editor = beginsTurn ? new MessageEditor(this.#session, event, this.#openSession) : null;
    if (editor) element.append(editor.element);
    const render = () => {
      element.classList.toggle("withdrawn", this.#session.withdrawnSeqs.has(event.seq));
      editor?.render();
    };
    return { element, render };
  }

  #renderLiveReplies() {
    const runIds = [...this.#session.liveReplies.keys()];
    this.#liveReplies.update(runIds, String, (runId) => this.#createLiveRow(runId));
  }

  /** @param {string} runId @returns {Row} */
  #createLiveRow(runId) {
    const { agent, internal } = this.#session.liveReplies.get(runId) ?? {};
    const text = createText();
    const reasoningText = createText();
    const reasoning = createReasoning(reasoningText);
    reasoning.open = true;
    const author = internal ? `${agent}, writing for another agent` : `${agent}, writing`;
    const render = () => {
      const reply = this.#session.liveReplies.get(runId);
      setText(text, reply?.text || "…");
      setText(reasoningText, reply?.reasoning ?? "");
      reasoning.hidden = !reply?.reasoning;
    };
    return { element: h("div", {}, reasoning, createBubble(author, text)), render };
  }
}

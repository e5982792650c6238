// One session as the server has stored it. Every view and every command belongs to one such model for its lifetime.

import { callApi, hasStatus, serializeLoads } from "./api.js";

/** @typedef {{opened: StoredEvent, resolved?: StoredEvent}} RequestState */
/** @typedef {{source: string, target: string, isBranch: boolean}} Handoff */
/** @typedef {{seq: number, agent: string, title: string, handoffs: Handoff[]}} Turn */
/** @typedef {{runId: string, agent: string, internal: boolean, text: string, reasoning: string, seq: number | null}} LiveReply */

/** Dispatches `change`. */
export class SessionModel extends EventTarget {
  /** @type {"loading" | "new" | "missing" | "forbidden" | "stored" | "gone"} */
  presence = "loading";
  /** @type {StoredEvent[]} */
  events = [];
  /** @type {CurrentState} */
  now = { state: {} };
  /** @type {Map<string, RequestState>} */
  requests = new Map();
  /** @type {Turn[]} */
  turns = [];
  /** The events that a guard refused or a retry withdrew. @type {Set<number>} */
  withdrawnSeqs = new Set();
  /** The replies that models are writing, by run id. @type {Map<string, LiveReply>} */
  liveReplies = new Map();
  /** Streamed reasoning by the `seq` of its reply, as not every model stores it. @type {Map<number, string>} */
  liveReasoning = new Map();
  /** The number of loads that have begun, and the number of the latest that completed. */
  startedLoadCount = 0;
  completedLoadNumber = 0;
  load = serializeLoads(() => this.#loadNewEvents());
  #mayCreate;

  /** @param {string} id @param {boolean} mayCreate Whether a message may begin the session, if it does not exist. */
  constructor(id, mayCreate) {
    super();
    this.id = id;
    this.#mayCreate = mayCreate;
  }

  /** The fields by which a command names this session, and no later one with its id. */
  get reference() {
    return { session: this.id, created_at: this.events[0]?.time };
  }

  get openRequests() {
    return [...this.requests.values()].filter(({ resolved }) => !resolved).map(({ opened }) => opened);
  }

  /** The request by which a person holds the session, if one does. */
  get humanRequest() {
    return this.presence === "stored" ? this.openRequests.find(({ kind }) => kind === "human") : undefined;
  }

  /** The last event that opened, stopped or ended a run. */
  get lastRunEvent() {
    return this.events.findLast(({ type }) => type.startsWith("run_") || type === "rewound");
  }

  get status() {
    if (this.presence !== "stored") return this.presence;
    if (this.now.retry_at) return "retrying";
    if (this.now.running) return "running";
    if (this.openRequests.length) return "waiting";
    if (this.now.failed) return "failed";
    return this.now.failure || this.lastRunEvent?.type === "run_cancelled" ? "stopped" : "idle";
  }

  /** Whether an error or a cancellation left a turn that can continue. */
  get isResumable() {
    return this.presence === "stored" && Boolean(this.now.failure) && !this.lastRunEvent?.ends_turn;
  }

  /** @param {string} messageId */
  hasMessage(messageId) {
    return this.events.some((event) => event.message_id === messageId);
  }

  /** @param {LiveEvent} event */
  applyLiveEvent({ type, run_id: runId, agent, internal, text, seq }) {
    let reply = this.liveReplies.get(runId);
    if (!reply || type === "model_started") {
      const missedText = type === "text_delta" ? "… " : "";
      reply = { runId, agent, internal, text: missedText, reasoning: "", seq: null };
      this.liveReplies.set(runId, reply);
    }
    if (type === "text_delta") reply.text += text;
    if (type === "reasoning_delta") reply.reasoning += text;
    if (type === "text_reset") reply.text = "";
    if (type === "model_finished" && seq) {
      reply.seq = seq;
      if (reply.reasoning) this.liveReasoning.set(seq, reply.reasoning);
    }
    this.#notifyViews();
  }

  async #loadNewEvents() {
    if (this.presence === "gone") return;
    const loadNumber = ++this.startedLoadCount;
    try {
      for (let hasMore = true; hasMore;) {
        const page = await callApi("events", { ...this.reference, after: this.events.length });
        for (const event of page.events) this.#applyEvent(event);
        this.now = page.now ?? this.now;
        hasMore = Boolean(page.more);
      }
      this.presence = this.#findPresence();
    } catch (error) {
      if (!hasStatus(error, 403, 410)) throw error;
      this.presence = hasStatus(error, 403) ? "forbidden" : "gone";
    }
    this.completedLoadNumber = loadNumber;
    this.#notifyViews();
  }

  #findPresence() {
    if (this.events.length) return "stored";
    return this.#mayCreate ? "new" : "missing";
  }

  /** @param {StoredEvent} event */
  #applyEvent(event) {
    this.events.push(event);
    const requestId = event.request_id ?? "";
    const request = this.requests.get(requestId);
    if (event.type === "request_opened") this.requests.set(requestId, { opened: event });
    if (event.type === "request_resolved" && request) request.resolved = event;
    if (event.type === "input_refused" && event.results == null) this.withdrawnSeqs.add(Number(event.message));
    if (event.type === "rewound") {
      for (let seq = Number(event.message); seq < event.seq; seq++) this.withdrawnSeqs.add(seq);
    }
    this.#updateTurns(event);
  }

  /** @param {StoredEvent} event */
  #updateTurns(event) {
    const isHandoff = event.type === "handoff_started";
    const isNewMessage = event.type === "user_message" && !event.same_turn && !event.refused;
    const isTransfer = isHandoff && event.by && !event.returned;
    if (isNewMessage || isTransfer || event.type === "prompt_fired") {
      const title = event.transcript.at(-1)?.text ?? (isTransfer ? `Handoff by ${event.by}` : "Scheduled prompt");
      this.turns.push({ seq: event.seq, agent: event.agent, title, handoffs: [] });
    }
    if (isHandoff && event.target) {
      const isBranch = Boolean(event.target_branch ?? event.branch);
      this.turns.at(-1)?.handoffs.push({ source: event.agent, target: event.target, isBranch });
    }
  }

  #notifyViews() {
    for (const [runId, { seq }] of this.liveReplies) {
      const lastEvent = this.events.findLast((event) => event.run_id === runId);
      const hasRunEnded = /^run_(completed|suspended|failed|cancelled)$/.test(lastEvent?.type ?? "");
      const isStored = seq !== null && seq <= this.events.length;
      if (isStored || hasRunEnded || this.presence === "gone") this.liveReplies.delete(runId);
    }
    this.dispatchEvent(new Event("change"));
  }
}

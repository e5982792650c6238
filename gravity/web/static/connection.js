// The one stream that keeps the page current. While nothing changes, the page makes no other request.

import { hasStatus, streamUpdates } from "./api.js";
import { getElement, setText } from "./dom.js";

const MIN_RETRY_DELAY_MS = 250;
const MAX_RETRY_DELAY_MS = 5000;
/** The server sends a line at least every 25 seconds. */
const SILENCE_TIMEOUT_MS = 60_000;

export class Connection {
  #loadLists;
  /** @type {import("./session.js").SessionModel | null} */
  #session = null;
  #isEnabled = false;
  #controller = new AbortController();
  #timer = 0;
  #retryDelay = MIN_RETRY_DELAY_MS;
  #listVersion = "";

  /** @param {() => Promise<void>} loadLists */
  constructor(loadLists) {
    this.#loadLists = loadLists;
    // A hidden tab releases its stream, because a browser allows only six HTTP/1.1 connections to a server.
    document.addEventListener("visibilitychange", () => this.#connect());
  }

  /** @param {import("./session.js").SessionModel} session */
  start(session) {
    this.#session = session;
    this.#isEnabled = true;
    this.#connect();
  }

  stop() {
    this.#isEnabled = false;
    this.#listVersion = "";
    this.#disconnect();
    setText(getElement("notice"), "");
  }

  /** Say that the page may be outdated, and connect again after a delay. */
  reportFailure() {
    if (!this.#isEnabled) return;
    this.#disconnect();
    this.#listVersion = "";
    setText(getElement("notice"), "The server does not answer, so this page may be outdated. Trying again.");
    this.#timer = setTimeout(() => this.#connect(), this.#retryDelay);
    this.#retryDelay = Math.min(this.#retryDelay * 2, MAX_RETRY_DELAY_MS);
  }

  #disconnect() {
    this.#controller.abort();
    clearTimeout(this.#timer);
  }

  async #connect() {
    this.#disconnect();
    const session = this.#session;
    if (!this.#isEnabled || !session || document.hidden) return;
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    const reportFailure = () => signal.aborted || this.reportFailure();
    session.liveReplies.clear(); // text may have been missed
    try {
      for await (const update of streamUpdates(session.presence === "forbidden" ? null : session.id, signal)) {
        if (signal.aborted) return;
        clearTimeout(this.#timer);
        this.#timer = setTimeout(reportFailure, SILENCE_TIMEOUT_MS);
        this.#applyUpdate(session, update).catch(reportFailure);
      }
      if (signal.aborted) return;
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.#connect(), this.#retryDelay);
    } catch (error) {
      const isNewlyForbidden = hasStatus(error, 403) && session.presence !== "forbidden";
      if (isNewlyForbidden) await session.load().catch(reportFailure);
      if (isNewlyForbidden && session.status === "forbidden" && !signal.aborted) this.#connect();
      else reportFailure();
    }
  }

  /** @param {import("./session.js").SessionModel} session @param {Update} update */
  async #applyUpdate(session, update) {
    if (update.type === "session") await session.load();
    if (update.type === "live") session.applyLiveEvent(update.event);
    if (update.type === "lists" && update.version !== this.#listVersion) {
      this.#listVersion = update.version;
      await this.#loadLists();
      this.#retryDelay = MIN_RETRY_DELAY_MS;
      setText(getElement("notice"), "");
    }
  }
}

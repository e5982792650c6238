// The search, the inbox and the list of sessions.

import { callApi, serializeLoads } from "./api.js";
import {
  createBadge,
  createButton,
  createCaption,
  createOptions,
  h,
  KeyedList,
  setChildren,
  setEnabled,
  setText,
} from "./dom.js";
import { formatTimeOrDate } from "./format.js";

const SEARCH_DELAY_MS = 200;
const STATUSES = ["failed", "stopped", "waiting", "running", "ready", "idle"];

/** @param {string} label @param {string} anyLabel @param {string[]} names */
function createFilter(label, anyLabel, names) {
  return h("select", { "aria-label": label }, h("option", { value: "" }, anyLabel), createOptions(names));
}

/** @param {string} text */
const createTitle = (text) => h("span", { class: "truncate" }, h("bdi", {}, text));

/** @param {InboxRow} row */
function createRequestCells(row) {
  const titles = new Map([
    ["approval", `Approve ${row.tool}`],
    ["human", `For ${row.agent}`],
  ]);
  const previews = row.arguments.map((text) => h("bdi", {}, text));
  return [
    createTitle(titles.get(row.kind) ?? row.message),
    createBadge(row.kind),
    previews.length > 0 && h("span", { class: "arguments" }, previews),
    createCaption(row.session_id),
    createCaption(formatTimeOrDate(row.opened_at)),
  ];
}

/** @param {SessionRow} row */
function createSessionCells({ id, status, agent, updated }) {
  return [createTitle(id || '""'), createBadge(status), createCaption(agent), createCaption(formatTimeOrDate(updated))];
}

/** A list with a note under it, and the buttons that turn its pages. */
class PagedList {
  /** @param {string} id @param {(step: number) => void} turnPage */
  constructor(id, turnPage) {
    this.rows = new KeyedList(h("div"));
    this.note = h("p", { class: "empty", role: "status" });
    this.previousButton = createButton("Previous", () => turnPage(-1));
    this.nextButton = createButton("Next", () => turnPage(1));
    this.pager = h("div", { class: "row pager" }, this.previousButton, this.nextButton);
    this.element = h("div", { id }, this.rows.element, this.note, this.pager);
  }

  /** @param {string} note @param {boolean} hasPrevious @param {boolean} hasNext */
  renderFooter(note, hasPrevious, hasNext) {
    setText(this.note, note);
    setEnabled(this.previousButton, hasPrevious);
    setEnabled(this.nextButton, hasNext);
    this.pager.hidden = !hasPrevious && !hasNext;
  }
}

export class ListsView {
  load = serializeLoads(() => this.#loadLists());
  #openSession;
  #onError;
  #search = h("input", { type: "search", "aria-label": "Search", placeholder: "Session or request id", dir: "auto" });
  #status = createFilter("Filter by status", "Status", STATUSES);
  #agent = createFilter("Filter by agent", "Agent", []);
  #tool = createFilter("Filter by tool", "Tool", []);
  #count = h("span", { id: "count", class: "tag waiting" });
  #inbox = new PagedList("inbox", (step) => this.#turnInboxPage(step));
  #sessions = new PagedList("sessions", (step) => this.#turnSessionsPage(step));
  #inboxOffset = 0;
  #inboxPageSize = 0;
  /** The last row of each page of sessions before the one to show. @type {SessionRow[]} */
  #cursors = [];
  /** @type {SessionRow[]} */
  #sessionRows = [];
  /** @type {string | null} */
  #currentId = null;
  #searchTimer = 0;

  /** @param {TeamInfo} team @param {import("./session-view.js").OpenSession} openSession @param {() => void} onError */
  constructor(team, openSession, onError) {
    this.#openSession = openSession;
    this.#onError = onError;
    this.#agent.append(...createOptions(team.members.map(({ name }) => name)));
    for (const filter of [this.#status, this.#agent, this.#tool]) filter.onchange = () => this.#restartSearch();
    this.#search.oninput = () => {
      clearTimeout(this.#searchTimer);
      this.#searchTimer = setTimeout(() => this.#restartSearch(), SEARCH_DELAY_MS);
    };
    this.#search.onkeydown = (event) => {
      if (event.key === "Enter") this.#openOnlyMatch();
    };
    const filters = h("div", { class: "row filters" }, this.#status, this.#agent, this.#tool);
    const lists = [
      h("h2", {}, "Inbox ", this.#count),
      this.#inbox.element,
      h("h2", {}, "Sessions"),
      this.#sessions.element,
    ];
    this.element = h("div", {}, h("search", {}, this.#search, filters), lists);
  }

  /** @param {string | null} sessionId */
  markCurrent(sessionId) {
    this.#currentId = sessionId;
    for (const item of this.element.querySelectorAll("[data-session]")) {
      item.ariaCurrent = String(item.getAttribute("data-session") === sessionId);
    }
  }

  #reload() {
    return this.load().catch(this.#onError);
  }

  #restartSearch() {
    clearTimeout(this.#searchTimer);
    this.#inboxOffset = 0;
    this.#cursors = [];
    return this.#reload();
  }

  async #openOnlyMatch() {
    await this.#restartSearch();
    const text = this.#search.value.trim();
    const rows = this.#sessionRows;
    const match = rows.length === 1 ? rows[0] : rows.find(({ id }) => id === text);
    if (match) this.#openSession(match.id, { requestId: text });
  }

  /** @param {number} step */
  #turnInboxPage(step) {
    this.#inboxOffset = Math.max(this.#inboxOffset + step * this.#inboxPageSize, 0);
    this.#reload();
  }

  /** @param {number} step */
  #turnSessionsPage(step) {
    const lastRow = this.#sessionRows.at(-1);
    if (step < 0) this.#cursors.pop();
    else if (lastRow && lastRow !== this.#cursors.at(-1)) this.#cursors.push(lastRow);
    this.#reload();
  }

  #buildQueries() {
    const search = { text: this.#search.value, agent: this.#agent.value || null, tool: this.#tool.value || null };
    const cursor = this.#cursors.at(-1);
    return {
      inbox: { ...search, offset: this.#inboxOffset },
      sessions: { ...search, status: this.#status.value || null, after: cursor?.id, after_updated: cursor?.updated },
    };
  }

  async #loadLists() {
    const queries = this.#buildQueries();
    const [inbox, sessions] = await Promise.all([
      callApi("inbox", queries.inbox),
      callApi("sessions", queries.sessions),
    ]);
    if (JSON.stringify(queries) !== JSON.stringify(this.#buildQueries())) return; // a newer load follows
    this.#renderInbox(inbox);
    this.#renderSessions(sessions);
    this.markCurrent(this.#currentId);
  }

  /** @param {string} sessionId @param {string} [requestId] */
  #createItem(sessionId, requestId) {
    return createButton("", () => this.#openSession(sessionId, { requestId }), {
      class: "item",
      "data-session": sessionId,
    });
  }

  /** @param {Responses["inbox"]} page */
  #renderInbox({ rows, offset, page_size: pageSize, match_count: matchCount, total, tools }) {
    this.#inboxOffset = offset;
    this.#inboxPageSize = pageSize;
    const knownTools = new Set([...this.#tool.options].map(({ value }) => value));
    this.#tool.append(...createOptions(tools.filter((name) => !knownTools.has(name))));
    /** @param {InboxRow} row */
    const createRow = (row) => {
      const element = this.#createItem(row.session_id, row.id);
      setChildren(element, createRequestCells(row));
      return { element };
    };
    this.#inbox.rows.update(rows, ({ id }) => id, createRow);
    let note = rows.length < total ? `${offset + 1} to ${offset + rows.length} of ${matchCount}` : "";
    if (!matchCount) note = total ? "No request matches." : "Nothing waits.";
    this.#inbox.renderFooter(note, offset > 0, offset + rows.length < matchCount);
    setText(this.#count, total ? total.toLocaleString() : "");
  }

  /** @param {Responses["sessions"]} page */
  #renderSessions({ rows, more, scan_limit: scanLimit }) {
    this.#sessionRows = rows;
    /** @param {SessionRow} firstVersion */
    const createRow = ({ id }) => {
      const element = this.#createItem(id);
      const findRows = () => this.#sessionRows.filter((row) => row.id === id);
      return { element, render: () => setChildren(element, findRows().flatMap(createSessionCells)) };
    };
    this.#sessions.rows.update(rows, ({ id }) => id, createRow);
    const isFiltered = [this.#search, this.#status, this.#agent, this.#tool].some(({ value }) => value);
    let note = "";
    if (!rows.length) note = isFiltered ? "No session matches." : "No sessions here.";
    if (scanLimit) note += ` Only the latest ${scanLimit.toLocaleString()} sessions were searched.`;
    this.#sessions.renderFooter(note, this.#cursors.length > 0, more);
  }
}

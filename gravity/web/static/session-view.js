// The chat pane and the detail pane of one session. Opening another session replaces all of it.

import { ChatView } from "./chat.js";
import { Composer } from "./composer.js";
import { createButton, getElement, h, markCurrentButton, setChildren } from "./dom.js";
import { GraphView } from "./graph.js";
import { createStatePanel, createUsagePanel, ViewPanel } from "./panels.js";
import { TimelinePanel } from "./timeline.js";
import { Toolbar } from "./toolbar.js";

/** @typedef {(id: string, options?: {mayCreate?: boolean, requestId?: string, mustReload?: boolean}) => void} OpenSession */

/** @type {Record<string, string>} */
const PRESENCE_NOTES = {
  new: "This session is new. Write as the customer to begin it.",
  missing: "There is no session with this id.",
  forbidden: "You have no access to this session.",
  gone: "This session is gone: it was deleted, or a server that kept it in memory restarted. This is its last known state.",
};

export class SessionView {
  #openSession;
  #toolbar;
  #chat;
  #graph;
  /** @type {Record<string, import("./dom.js").Row>} */
  #panels;
  #tab = "Timeline";
  #tabs = h("nav", { class: "tabs", "aria-label": "Details" });
  #presence = h("div", { id: "presence", role: "status" });
  #shownPresence = "";

  /** @param {import("./session.js").SessionModel} session @param {TeamInfo} team @param {OpenSession} openSession */
  constructor(session, team, openSession) {
    this.session = session;
    this.composer = new Composer(session, team);
    this.#openSession = openSession;
    this.#toolbar = new Toolbar(session, team, { onTakeOver: () => this.composer.selectOperator(), openSession });
    this.#chat = new ChatView(session, openSession);
    this.#graph = new GraphView(session, team);
    const viewPanel = new ViewPanel(session, team);
    /** @param {StoredEvent} call */
    const showCall = (call) => {
      viewPanel.selectCall(call);
      this.#selectTab("Agent's view");
      viewPanel.element.focus();
    };
    this.#panels = {
      Timeline: new TimelinePanel(session, showCall),
      "Agent's view": viewPanel,
      Usage: createUsagePanel(session),
      State: createStatePanel(session),
    };
    const tabNames = Object.keys(this.#panels);
    this.#tabs.append(
      ...tabNames.map((name) => createButton(name, () => this.#selectTab(name), { "data-name": name })),
    );
    const panelElements = Object.values(this.#panels).map(({ element }) => element);
    const panel = h("div", { id: "panel" }, panelElements);
    setChildren(getElement("chat"), this.#toolbar.element, this.#presence, this.#chat.element, this.composer.element);
    setChildren(getElement("detail"), this.#graph.element, this.#tabs, panel);
    session.addEventListener("change", () => this.#render());
    this.#render();
  }

  /** @param {string} requestId */
  revealRequest(requestId) {
    this.#chat.revealRequest(requestId);
  }

  /** @param {string} name */
  #selectTab(name) {
    this.#tab = name;
    this.#render();
  }

  #render() {
    markCurrentButton(this.#tabs, this.#tab);
    for (const [name, { element }] of Object.entries(this.#panels)) element.hidden = name !== this.#tab;
    this.#renderPresence();
    this.#toolbar.render();
    this.composer.render();
    if (this.session.presence === "loading") return;
    this.#chat.render();
    this.#graph.render();
    this.#panels[this.#tab].render?.();
  }

  #renderPresence() {
    const { presence, id } = this.session;
    if (presence === this.#shownPresence) return;
    this.#shownPresence = presence;
    const startSession = () => this.#openSession(id, { mayCreate: true, mustReload: true });
    setChildren(
      this.#presence,
      PRESENCE_NOTES[presence] && h("p", {}, PRESENCE_NOTES[presence]),
      presence === "missing" && createButton("Start a session with this id", startSession),
      presence === "gone" && createButton("Look up this id again", () => this.#openSession(id, { mustReload: true })),
    );
  }
}

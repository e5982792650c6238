// The graph pane: the choice of a turn, zoom, and the legend.

import { callApi, serializeLoads } from "./api.js";
import { createButton, createSvg, h, KeyedList, setChildren, setText } from "./dom.js";
import { formatError, isolateText } from "./format.js";
import { drawGraph, measureWidths } from "./graph-drawing.js";

const MARGIN = 24;
const ZOOM_STEP = 1.4;
const MAX_SCALE = 4;
const MAX_ROUTED_STEPS = 200;
const MAX_TITLE_LENGTH = 40;
const LEGEND = {
  agent: "agent",
  router: "router",
  human: "person",
  team: "nested team",
  handoff: "handoff",
  returns: "returning",
  "next-agent": "always next",
  computed: "not declared",
  highlighted: "this turn",
  branch: "parallel branch",
};

function createLegend() {
  const items = Object.entries(LEGEND).map(([name, label]) => h("li", {}, h("i", { class: `key ${name}` }), label));
  return h("ul", { class: "legend dim", "aria-label": "Legend" }, items);
}

/** Branches run at the same time, so they are named apart from the sequence. @param {import("./session.js").Turn} turn */
function formatPath({ agent, handoffs }) {
  const sequence = [agent, ...handoffs.filter(({ isBranch }) => !isBranch).map(({ target }) => target)];
  const branchNames = new Set(handoffs.filter(({ isBranch }) => isBranch).map(({ target }) => target));
  const otherNames = [...branchNames.difference(new Set(sequence))];
  const branches = otherNames.length ? `, with branches to ${otherNames.map(isolateText).join(", ")}` : "";
  return sequence.map(isolateText).join(" → ") + branches;
}

export class GraphView {
  #session;
  #members;
  #widths;
  #svg = createSvg("svg", { role: "img" });
  #viewport = h("div", { class: "viewport", tabindex: 0, role: "region", "aria-label": "Graph" }, this.#svg);
  #turn = h("select", { "aria-label": "Turn" });
  #turnOptions = new KeyedList(h("optgroup", { label: "Turns" }));
  #path = h("p", { class: "dim truncate" });
  #note = h("p", { class: "dim" });
  #expandButton = createButton("Expand", () => this.#toggleExpansion());
  #size = { width: 1, height: 1 };
  /** null while the graph is fitted to its box. @type {number | null} */
  #scale = null;
  #drawnKey = "";
  #draw = serializeLoads(() => this.#loadGraph());

  /** @param {import("./session.js").SessionModel} session @param {TeamInfo} team */
  constructor(session, team) {
    this.#session = session;
    this.#members = team.members;
    this.#widths = measureWidths(team.members);
    this.#turn.append(h("option", { value: "" }, "Latest turn"), this.#turnOptions.element);
    this.#turn.onchange = () => this.#draw();
    const controls = h(
      "div",
      { class: "row" },
      this.#turn,
      createButton("−", () => this.#zoom(1 / ZOOM_STEP), { "aria-label": "Zoom out" }),
      createButton("+", () => this.#zoom(ZOOM_STEP), { "aria-label": "Zoom in" }),
      createButton("Fit", () => this.#setScale(null)),
      this.#expandButton,
    );
    this.element = h("div", { id: "graph" }, controls, this.#viewport, this.#path, this.#note, createLegend());
    this.element.onkeydown = (event) => {
      if (event.key === "Escape" && this.element.classList.contains("expanded")) this.#toggleExpansion();
    };
    new ResizeObserver(() => this.#setScale(this.#scale)).observe(this.#viewport);
  }

  render() {
    const { turns } = this.#session;
    /** @param {number} index */
    const createOption = (index) => {
      const label = `${index + 1}: ${turns[index].title.slice(0, MAX_TITLE_LENGTH)}`;
      return { element: h("option", { value: index }, label) };
    };
    this.#turnOptions.update([...turns.keys()], String, createOption);
    this.#draw();
  }

  async #loadGraph() {
    const turn = this.#session.turns.at(this.#turn.value ? Number(this.#turn.value) : -1);
    const key = JSON.stringify([turn?.agent, turn?.handoffs]);
    if (key === this.#drawnKey) return;
    const memberNames = this.#members.map(({ name }) => name);
    const pathNames = turn ? [turn.agent, ...turn.handoffs.map(({ target }) => target)] : [];
    const path = pathNames.map((name) => memberNames.indexOf(name));
    const steps = (turn?.handoffs ?? [])
      .map((step) => ({ ...step, source: memberNames.indexOf(step.source), target: memberNames.indexOf(step.target) }))
      .filter(({ source, target }) => source >= 0 && target >= 0);
    const pairs = new Map(steps.map(({ source, target }) => [`${source} ${target}`, [source, target]]));
    try {
      const taken = [...pairs.values()].slice(0, MAX_ROUTED_STEPS);
      const layout = await callApi("graph", { widths: this.#widths, taken });
      setChildren(this.#svg, drawGraph(layout, this.#members, this.#widths, steps, path));
      this.#svg.ariaLabel = `The team. Path: ${this.#path.textContent || "none yet"}`;
      setText(this.#path, turn ? formatPath(turn) : "");
      this.#setBox(layout.box);
      setText(this.#note, layout.hidden_count ? `${layout.hidden_count} more declared handoffs are not drawn.` : "");
      this.#drawnKey = key;
    } catch (error) {
      setText(this.#note, `The graph is not current. ${formatError(error)}`);
    }
  }

  /** @param {number[]} box */
  #setBox([left, bottom, right, top]) {
    this.#size = { width: right - left + 2 * MARGIN, height: top - bottom + 2 * MARGIN };
    this.#svg.setAttribute("viewBox", `${left - MARGIN} ${-top - MARGIN} ${this.#size.width} ${this.#size.height}`);
    this.#viewport.style.setProperty("--graph-height", `${this.#size.height}px`);
    this.#setScale(this.#scale);
  }

  #computeFittedScale() {
    const { width, height } = this.#viewport.getBoundingClientRect();
    return Math.min(width / this.#size.width, height / this.#size.height, 1);
  }

  /** @param {number | null} scale */
  #setScale(scale) {
    this.#scale = scale;
    const shownScale = scale ?? this.#computeFittedScale();
    this.#svg.setAttribute("width", String(Math.floor(this.#size.width * shownScale)));
    this.#svg.setAttribute("height", String(Math.floor(this.#size.height * shownScale)));
  }

  /** The point at the centre of the box stays there. @param {number} factor */
  #zoom(factor) {
    const viewport = this.#viewport;
    const centerX = (viewport.scrollLeft + viewport.clientWidth / 2) / viewport.scrollWidth;
    const centerY = (viewport.scrollTop + viewport.clientHeight / 2) / viewport.scrollHeight;
    const fittedScale = this.#computeFittedScale();
    const scale = Math.min((this.#scale ?? fittedScale) * factor, MAX_SCALE);
    this.#setScale(scale > fittedScale ? scale : null);
    viewport.scrollLeft = centerX * viewport.scrollWidth - viewport.clientWidth / 2;
    viewport.scrollTop = centerY * viewport.scrollHeight - viewport.clientHeight / 2;
  }

  #toggleExpansion() {
    setText(this.#expandButton, this.element.classList.toggle("expanded") ? "Collapse" : "Expand");
  }
}

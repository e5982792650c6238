// The team's graph as SVG, from the server's layout, whose y axis points upward.

import { createSvg } from "./dom.js";

const FONT = "600 13px system-ui, sans-serif";
const NODE_PADDING = 28;
const MAX_NODE_WIDTH = 10_000;
const CORNER_RADII = { human: 14, agent: 7, router: 0 };

/** @typedef {{source: number, target: number, isBranch: boolean}} Step A handoff, by member indexes. */

/** The width that each member's whole name needs in this browser's fonts. @param {Member[]} members */
export function measureWidths(members) {
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  if (!context) throw new Error("This browser cannot measure text.");
  context.font = FONT;
  return members.map(({ name }) => Math.min(Math.ceil(context.measureText(name).width) + NODE_PADDING, MAX_NODE_WIDTH));
}

/** @param {number[]} point */
const formatPoint = ([x, y]) => `${x} ${-y}`;

/** @param {GraphEdge} edge @param {Step[]} steps */
function createEdge({ source, target, kind, points: [start, ...controlPoints], tip }, steps) {
  const path = `M${formatPoint(start)}C${controlPoints.map(formatPoint).join(" ")}L${formatPoint(tip)}`;
  const element = createSvg("path", { class: `edge ${kind}`, d: path });
  const ownSteps = steps.filter((step) => step.source === source && step.target === target);
  element.classList.toggle("highlighted", ownSteps.length > 0);
  element.classList.toggle(
    "branch",
    ownSteps.some(({ isBranch }) => isBranch),
  );
  return element;
}

/** @param {Member} member @param {number[]} center @param {number} width @param {number} height */
function createNode({ name, kind, description }, [x, y], width, height) {
  return createSvg(
    "g",
    { class: "node" },
    createSvg("title", {}, `${name} (${kind}) ${description ?? ""}`),
    createSvg("rect", { x: x - width / 2, y: -y - height / 2, width, height, rx: CORNER_RADII[kind] }),
    createSvg("text", { x, y: -y }, name),
  );
}

/** @param {number[]} box */
function createTeamBox([left, bottom, right, top]) {
  return createSvg("rect", { class: "team", x: left, y: -top, width: right - left, height: top - bottom, rx: 10 });
}

function createArrowhead() {
  const geometry = { viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 9, markerHeight: 9, orient: "auto" };
  const attributes = { id: "arrowhead", markerUnits: "userSpaceOnUse", ...geometry };
  return createSvg("marker", attributes, createSvg("path", { d: "M0 0L8 4L0 8z" }));
}

/**
 * @param {Responses["graph"]} layout @param {Member[]} members @param {number[]} widths
 * @param {Step[]} steps @param {number[]} path The indexes of the members that took part in the turn, in order.
 */
export function drawGraph(layout, members, widths, steps, path) {
  const nodes = members.map((member, index) => {
    const node = createNode(member, layout.nodes[index], widths[index], layout.node_height);
    node.classList.toggle("highlighted", path.includes(index));
    node.classList.toggle("active", path.at(-1) === index);
    return node;
  });
  const edges = layout.edges.map((edge) => createEdge(edge, steps));
  return [createArrowhead(), ...layout.teams.map(createTeamBox), ...edges, ...nodes];
}

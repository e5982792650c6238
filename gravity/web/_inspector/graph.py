"""The team's graph, laid out by Graphviz. It gets sizes and no names, so no text can be taken for its syntax."""

import asyncio
import functools
import json
import math
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from starlette.exceptions import HTTPException
lazy import pygraphviz

from gravity import Team
from gravity.web._inspector.command import Command, CommandContext

_POINTS_PER_INCH = 72
_NODE_HEIGHT = 28
_MAX_DRAWN_EDGES = 200
"""With more, the layout takes seconds and shows a solid mesh, so only a spanning tree is drawn."""
_LEAVES_PER_COLUMN = 8
_MAX_LEAF_COLUMNS = 4
_graphviz_lock = threading.Lock()
"""Graphviz keeps its state in global variables."""


class _Edge(NamedTuple):
    """`source` and `target` are indexes in `Team.agents`."""

    source: int
    target: int
    kind: str


class GetGraph(Command):
    """Coordinates are pixels, with y upward.

    Attributes:
        widths: Of each member's box, which only the browser can measure.
        taken: The handoffs of one turn, as pairs of member indexes. Those that the layout lacks, such as a router's,
            are routed around its boxes, which never move.
    """

    widths: list[Annotated[int, Field(ge=1, le=10_000)]]
    taken: list[tuple[int, int]] = Field(default=[], max_length=_MAX_DRAWN_EDGES)

    async def execute(self, context: CommandContext) -> object:
        member_count = len(context.team.agents)
        has_valid_indexes = all(0 <= index < member_count for pair in self.taken for index in pair)
        if len(self.widths) != member_count or not has_valid_indexes:
            raise HTTPException(409, "The team has changed. Load the page again.")
        return await asyncio.to_thread(self._build_graph, context.team)

    def _build_graph(self, team: Team) -> dict[str, Any]:
        indexes = {name: index for index, name in enumerate(team.agents)}
        declared = [_Edge(indexes[source], indexes[target], kind) for source, target, kind in team.edges()]
        declared = list(dict.fromkeys(declared))
        edges = declared if len(declared) <= _MAX_DRAWN_EDGES else _find_spanning_tree(declared)
        statements = [*self._iter_nodes(), *_iter_clusters(team, indexes), *_iter_layout_edges(edges, len(indexes))]
        layout = _run_graphviz("dot", "rankdir=LR; nodesep=0.13; ranksep=0.6; nslimit=8", *statements)
        objects = {item["name"]: item for item in layout["objects"]}
        positions = [objects[f"n{index}"]["pos"] for index in indexes.values()]
        drawn_pairs = {(edge.source, edge.target) for edge in edges}
        extra = [_Edge(*pair, "computed") for pair in dict.fromkeys(self.taken) if pair not in drawn_pairs]
        return {
            "box": _parse_numbers(layout["bb"]),
            "node_height": _NODE_HEIGHT,
            "nodes": [_parse_numbers(position) for position in positions],
            "teams": [_parse_numbers(item["bb"]) for item in objects.values() if "bb" in item],
            "edges": _dump_edges(edges, layout) + self._route_edges(extra, positions),
            "hidden_count": len(declared) - len(edges),
        }

    def _iter_nodes(self) -> Iterator[str]:
        yield f'node [shape=box, fixedsize=true, label="", height={_NODE_HEIGHT / _POINTS_PER_INCH}]'
        for index, width in enumerate(self.widths):
            yield f"n{index} [width={width / _POINTS_PER_INCH}]"

    def _route_edges(self, edges: list[_Edge], positions: list[str]) -> list[dict[str, Any]]:
        if not edges:
            return []
        statements = [f'n{index} [pos="{position}"]' for index, position in enumerate(positions)]
        statements += [f"n{edge.source} -> n{edge.target} [id={index}]" for index, edge in enumerate(edges)]
        layout = _run_graphviz("nop2", "notranslate=true; splines=true", *self._iter_nodes(), *statements)
        return _dump_edges(edges, layout)


@functools.lru_cache(maxsize=32)
def _run_graphviz(program: str, *statements: str) -> dict[str, Any]:
    source = "digraph {" + "\n".join(statements) + "}"
    with _graphviz_lock, pygraphviz.AGraph(string=source) as graph:
        layout: dict[str, Any] = json.loads(graph.draw(format="json0", prog=program))
    return layout


def _find_spanning_tree(edges: list[_Edge]) -> list[_Edge]:
    """For each member, the first edge that reaches it. The entry has index 0."""
    first_edges: dict[int, _Edge] = {}
    for edge in edges:
        if edge.target:
            first_edges.setdefault(edge.target, edge)
    return list(first_edges.values())


def _iter_clusters(team: Team, indexes: dict[str, int], path: str = "cluster") -> Iterator[str]:
    """A member of several nested teams is drawn in the first."""
    remaining = dict(indexes)
    for number, subteam in enumerate(team.subteams):
        members = {name: remaining.pop(name) for name in subteam.agents if name in remaining}
        if members:
            yield f"subgraph {path}_{number} {{"
            yield from (f"n{index}" for index in members.values())
            yield from _iter_clusters(subteam, members, f"{path}_{number}")
            yield "}"


def _iter_layout_edges(edges: list[_Edge], member_count: int) -> Iterator[str]:
    """The edges, and an invisible one from the entry to each member that only a function can reach.

    Many targets of one member are staggered over several columns, because one tall column would not fit the box.
    """
    targets = {edge.target for edge in edges}
    invisible = [_Edge(0, index, "") for index in range(1, member_count) if index not in targets]
    all_edges = edges + invisible
    target_counts = Counter(edge.source for edge in all_edges)
    for index, edge in enumerate(all_edges):
        column_count = min(math.ceil(target_counts[edge.source] / _LEAVES_PER_COLUMN), _MAX_LEAF_COLUMNS)
        is_leaf = target_counts[edge.target] <= 1
        length = 1 + index % column_count if is_leaf else 1
        yield f"n{edge.source} -> n{edge.target} [id={index}, minlen={length}]"


def _dump_edges(edges: list[_Edge], layout: dict[str, Any]) -> list[dict[str, Any]]:
    """Graphviz gives `e,TIP POINT...`: the arrow's tip, and then the points of a cubic Bézier spline."""
    splines = {int(item["id"]): item["pos"] for item in layout.get("edges", [])}
    rows = []
    for index, edge in enumerate(edges):
        tip, *points = [_parse_numbers(text) for text in splines[index].removeprefix("e,").split()]
        rows.append(edge._asdict() | {"points": points, "tip": tip})
    return rows


def _parse_numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]

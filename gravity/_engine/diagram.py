"""A team as a Mermaid flowchart."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gravity._engine.registry import AgentConfig

_ARROWS = {"handoff": "-->", "returns": "<-.->", "then": "==>"}
_UNSAFE_CHARACTER = re.compile(r"[^\w .,'\-\u00a1-\U0010ffff]")


class Edge(NamedTuple):
    """A declared handoff. `kind` is `handoff`, `returns` or `then`."""

    source: str
    target: str
    kind: str


def render_mermaid(configs: Mapping[str, AgentConfig], edges: Iterable[Edge]) -> str:
    node_ids = {name: f"n{index}" for index, name in enumerate(configs)}
    lines = ["flowchart LR"]
    lines += [f"    {node_ids[name]}{_render_node(config)}" for name, config in configs.items()]
    for source, target, kind in dict.fromkeys(edges):
        lines.append(f"    {node_ids[source]} {_ARROWS[kind]} {node_ids[target]}")
    return "\n".join(lines)


def _render_node(config: AgentConfig) -> str:
    # As entity codes, no character of a name can be Mermaid, Markdown or HTML.
    label = _UNSAFE_CHARACTER.sub(lambda match: f"#{ord(match[0])};", config.name)
    if config.router:
        return f'{{"{label}"}}'
    if config.is_human:
        return f'(["{label}"])'
    return f'["{label}"]'

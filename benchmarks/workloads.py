"""The workloads of the comparison, and their targets."""

from dataclasses import dataclass, field
from typing import Literal

from benchmarks.environment import PEER_REQUIREMENTS

type Metric = Literal["cpu_time", "wall_time", "memory", "startup_time"]

_UNITS = {"cpu_time": "ms", "wall_time": "s", "memory": "KiB", "startup_time": "s"}
_SQLITE_PEERS = ("agno", "openai-agents", "langgraph", "pydantic-ai")


@dataclass(frozen=True)
class Workload:
    """One row of the comparison.

    Attributes:
        target: The highest acceptable ratio of Gravity's measurement to the best reference's.
        scenario: Fields of `Scenario`. In a string, `{server}` and `{database}` are replaced.
        concurrency: The number of conversations at once, for `wall_time` and `memory`.
        model_latency: Seconds for each call of the in-process model, for `wall_time`.
        references: The frameworks whose best measurement divides Gravity's.
        include_bare: Whether the bare loop is measured too, as a lower bound.
    """

    name: str
    title_template: str
    target: float
    scenario: dict = field(default_factory=dict)
    metric: Metric = "cpu_time"
    concurrency: int = 1
    model_latency: float = 0.0
    references: tuple[str, ...] = tuple(PEER_REQUIREMENTS)
    include_bare: bool = True

    @property
    def title(self) -> str:
        return self.title_template.format(concurrency=self.concurrency)

    @property
    def unit(self) -> str:
        return _UNITS[self.metric]

    @property
    def provider(self) -> str | None:
        return self.scenario.get("provider")

    @property
    def transport(self) -> str:
        if self.provider:
            return f"{self.provider}/"
        if "litellm" in self.scenario:
            return "litellm"
        if "base_url" in self.scenario:
            return "HTTP"
        return "in-process"


def _build_provider_workloads(provider: str, conversation_target: float, peers: tuple[str, ...]) -> list[Workload]:
    scenario = {"base_url": "{server}/default", "provider": provider}
    streamed = {**scenario, "stream": True}
    options = {"references": peers, "include_bare": False}
    return [
        Workload(provider, "The conversation", conversation_target, scenario, **options),
        Workload(f"{provider}-stream", "Answer streamed in 200 chunks", 0.15, streamed, **options),
        Workload(f"{provider}-start", "New process to first answer", 0.5, scenario, "startup_time", **options),
    ]


PROVIDER_WORKLOADS = [
    *_build_provider_workloads("openai", 0.15, ("agno", "pydantic-ai", "openai-agents")),
    *_build_provider_workloads("anthropic", 0.25, ("agno", "pydantic-ai")),
    *_build_provider_workloads("gemini", 0.15, ("agno", "pydantic-ai")),
    *_build_provider_workloads("deepseek", 0.15, ("agno", "pydantic-ai", "openai-agents")),
]

_HTTP = {"base_url": "{server}/default"}
_SQLITE = {"database": "{database}"}
_BRANCHES = {"branch_count": 100}
_LITELLM = {**_HTTP, "litellm": True}
ENGINE_WORKLOADS = [
    Workload("conversation", "The conversation", 0.10),
    Workload("chain", "Eight handoffs in a chain", 0.10, {"chain": True}),
    Workload(
        "concurrent",
        "{concurrency:,} at once, wall time",
        0.10,
        metric="wall_time",
        concurrency=2000,
        model_latency=0.05,
    ),
    Workload("memory", "{concurrency:,} at once, memory for each", 0.25, metric="memory", concurrency=500),
    Workload("parallel", "100 parallel branches", 0.15, _BRANCHES, references=("langgraph",)),
    Workload(
        "parallel-latency",
        "100 branches of 200 ms, wall time",
        1.25,
        _BRANCHES,
        metric="wall_time",
        model_latency=0.2,
        references=("bare",),
    ),
    Workload("http", "The conversation", 0.125, _HTTP),
    Workload("stream", "Answer streamed in 200 chunks", 0.125, {**_HTTP, "stream": True}),
    Workload("history", "1,000 earlier messages as input", 0.08, {"base_url": "{server}/history", "history": True}),
    Workload("sqlite", "Stored in SQLite, fully synced", 0.25, _SQLITE, references=_SQLITE_PEERS),
    Workload(
        "approval",
        "Suspend, store, approve, resume",
        0.20,
        {**_SQLITE, "approval": True},
        references=_SQLITE_PEERS,
        include_bare=False,
    ),
    Workload("start", "New process to first answer", 0.40, _HTTP, "startup_time"),
    Workload("litellm", "The conversation", 1.10, _LITELLM, references=("bare",)),
    Workload(
        "litellm-stream", "Answer streamed in 200 chunks", 1.10, {**_LITELLM, "stream": True}, references=("bare",)
    ),
]

WORKLOADS = [*PROVIDER_WORKLOADS, *ENGINE_WORKLOADS]
WORKLOAD_GROUPS = {
    "all": WORKLOADS,
    "providers": PROVIDER_WORKLOADS,
    "engine": ENGINE_WORKLOADS,
    "in-process": [
        workload for workload in WORKLOADS if workload.transport == "in-process" and workload.scenario is not _BRANCHES
    ],
    "branches": [workload for workload in WORKLOADS if workload.scenario is _BRANCHES],
}

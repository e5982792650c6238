"""Attaching the observer to emitters, and detaching it."""

from dataclasses import dataclass, field
from typing import Self

from opentelemetry import trace
from opentelemetry.metrics import MeterProvider, get_meter

from gravity import ConfigError, Emitter, Member, Team
from gravity.otel._metrics import Metrics
from gravity.otel._observer import TracingObserver


def instrument(
    *sources: Team | Member | Emitter,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
    content: bool = False,
    name: str | None = None,
) -> Instrumentation:
    """Trace and measure the runs of teams, agents or emitters. To instrument one again replaces its settings.

    Args:
        tracer_provider: By default the global one, which may be set later.
        meter_provider: Likewise, for the metrics.
        content: Also record messages, and tools' arguments and results.
        name: The workflow's name. By default, that of the agent that a call enters by.
    """
    emitters = [source.events if isinstance(source, Team | Member) else source for source in sources]
    if not emitters or not all(isinstance(emitter, Emitter) for emitter in emitters):
        raise ConfigError("instrument() takes a team, agents or an emitter. Pass a provider as tracer_provider=.")
    if not isinstance(content, bool):  # the string "false" must not enable it
        raise ConfigError(f"content must be True or False, not {type(content).__name__}.")
    tracer = trace.get_tracer("gravity", None, tracer_provider)
    meter = get_meter("gravity", meter_provider=meter_provider)
    factory = _ObserverFactory(tracer, meter_provider, Metrics(meter), content, name)
    return Instrumentation(emitters, factory)


class Instrumentation:
    """What `instrument` returns. As a context manager, it is undone at the end of the block."""

    def __init__(self, emitters: list[Emitter], factory: _ObserverFactory) -> None:
        self._emitters = emitters
        self._factory = factory
        for emitter in emitters:
            emitter.observer = factory

    def uninstrument(self) -> None:
        """Trace no further runs. The spans that are open still end."""
        for emitter in self._emitters:
            if emitter.observer is self._factory:
                emitter.observer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.uninstrument()


@dataclass(frozen=True)
class _ObserverFactory:
    """Equal factories share one observer in a call, so agents that were instrumented one by one share its span."""

    tracer: trace.Tracer
    meter_provider: MeterProvider | None
    metrics: Metrics = field(compare=False)
    records_content: bool
    workflow_name: str | None

    def __call__(self, entry: str) -> TracingObserver:
        return TracingObserver(self.tracer, self.metrics, self.records_content, self.workflow_name or entry)

"""A span that is open, and records its duration as a metric when it ends."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, trace

from gravity.otel._metrics import Metrics
from gravity.toolkit import replace_surrogates

logger = logging.getLogger("gravity")

_NANOSECONDS = 1e9


class OpenSpan:
    """A span that has not ended. It keeps its attributes, since a span that is not sampled does not.

    Attributes:
        span_context: The context in which this span is current.
    """

    def __init__(
        self,
        tracer: trace.Tracer,
        metrics: Metrics,
        name: str,
        parent: OpenSpan | None,
        attributes: dict[str, Any],
        links: Sequence[trace.Link] = (),
    ) -> None:
        self.attributes = attributes
        self._metrics = metrics
        self._exception_type: str | None = None
        self._start_time = time.time_ns()
        self._last_chunk_time: int | None = None
        self._end_time: int | None = None
        parent_context = parent.span_context if parent else context.get_current()
        is_client = attributes["gen_ai.operation.name"] == "chat"
        kind = trace.SpanKind.CLIENT if is_client else trace.SpanKind.INTERNAL
        try:
            self.span = tracer.start_span(name, parent_context, kind, dict(attributes), links, self._start_time)
        except Exception:
            logger.exception("A sampler or span processor raised")
            self.span = trace.INVALID_SPAN
        self.span_context: context.Context = trace.set_span_in_context(self.span, parent_context)

    def set_attribute(self, name: str, value: Any) -> None:
        if isinstance(value, str):
            value = replace_surrogates(value)
        if value is not None:
            self.attributes[name] = value
            self.span.set_attribute(name, value)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make the span current for its work. It ends later, when the outcome is known, but with the time of this."""
        token = context.attach(self.span_context)
        try:
            yield
        except Exception as error:
            self._exception_type = type(error).__name__
            raise
        finally:
            self._end_time = time.time_ns()
            context.detach(token)

    def record_chunk(self) -> None:
        now = time.time_ns()
        seconds = max(now - (self._last_chunk_time or self._start_time), 0) / _NANOSECONDS
        is_first = self._last_chunk_time is None
        self._last_chunk_time = now
        self._metrics.record_chunk(seconds, self.attributes, is_first)
        if is_first:
            self.set_attribute("gen_ai.response.time_to_first_chunk", seconds)

    def end(self, outcome: str, error_type: str | None = None) -> None:
        self.set_attribute("gravity.outcome", outcome)
        if error_type:
            # Every call that may have taken effect has one `error.type`.
            exception_type = None if outcome == "unknown" else self._exception_type
            self.set_attribute("error.type", exception_type or error_type)
            self.span.set_status(trace.StatusCode.ERROR)
        end_time = self._end_time or time.time_ns()
        self._metrics.record_duration(max(end_time - self._start_time, 0) / _NANOSECONDS, self.attributes)
        try:
            self.span.end(end_time)
        except Exception:
            logger.exception("A span processor raised")

"""OpenTelemetry spans and metrics for turns, agents, models and tools, by the GenAI conventions."""

try:
    import opentelemetry.trace  # noqa: F401
except ImportError as error:
    raise ImportError('gravity.otel needs OpenTelemetry: pip install "gravity-handoff[otel]"') from error

from gravity.otel._instrumentation import Instrumentation, instrument

__all__ = ["Instrumentation", "instrument"]

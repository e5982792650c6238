"""The instruments of the GenAI conventions. Their attributes hold no id, so the number of series is bounded."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.metrics import Histogram, Meter

from gravity.otel._conventions import USAGE_NAMES

_SECONDS_BUCKETS = [0.01 * 2**power for power in range(14)]
_AGENT_SECONDS_BUCKETS = [0.1 * 2**power for power in range(13)]
_TOKEN_BUCKETS = [4**power for power in range(14)]
_CALL_BUCKETS = [2**power for power in range(8)]

_MODEL_KEYS = ("gen_ai.operation.name", "gen_ai.provider.name", "gen_ai.request.model", "gen_ai.response.model")
_AGENT_KEYS = ("gen_ai.operation.name", "gen_ai.agent.name", "error.type")
_TOOL_KEYS = (*_AGENT_KEYS, "gen_ai.tool.name", "gen_ai.tool.type")


class Metrics:
    """Each method takes a span's attributes, and records under those that the conventions list for the metric."""

    def __init__(self, meter: Meter) -> None:
        def create_histogram(name: str, unit: str, buckets: list[float] | list[int]) -> Histogram:
            return meter.create_histogram(f"gen_ai.{name}", unit, explicit_bucket_boundaries_advisory=buckets)

        self._model_duration = create_histogram("client.inference.duration", "s", _SECONDS_BUCKETS)
        self._first_chunk_time = create_histogram("client.inference.time_to_first_chunk", "s", _SECONDS_BUCKETS)
        self._later_chunk_time = create_histogram("client.inference.time_per_output_chunk", "s", _SECONDS_BUCKETS)
        self._tool_duration = create_histogram("execute_tool.duration", "s", _SECONDS_BUCKETS)
        self._agent_duration = create_histogram("invoke_agent.duration", "s", _AGENT_SECONDS_BUCKETS)
        self._model_call_count = create_histogram("invoke_agent.inference_calls", "{inference_call}", _CALL_BUCKETS)
        self._tool_call_count = create_histogram("invoke_agent.tool_calls", "{tool_call}", _CALL_BUCKETS)
        self._token_histograms = {
            key: create_histogram(f"client.inference.operation.{key}", "{token}", _TOKEN_BUCKETS)
            for key in ("input_tokens", "output_tokens")
        }
        self._token_counters = {
            name: meter.create_counter(f"gen_ai.client.inference.usage.{name}", "{token}")
            for name in USAGE_NAMES.values()
        }

    def record_duration(self, seconds: float, attributes: Mapping[str, Any]) -> None:
        match attributes["gen_ai.operation.name"]:
            case "chat":
                self._record_model_call(seconds, attributes)
            case "execute_tool":
                self._tool_duration.record(seconds, _select_attributes(attributes, _TOOL_KEYS))
            case "invoke_agent" | "invoke_workflow":
                self._agent_duration.record(seconds, _select_attributes(attributes, _AGENT_KEYS))

    def record_chunk(self, seconds: float, attributes: Mapping[str, Any], is_first: bool) -> None:
        histogram = self._first_chunk_time if is_first else self._later_chunk_time
        histogram.record(seconds, _select_attributes(attributes, _MODEL_KEYS))

    def record_call_counts(self, agent: str, model_call_count: int, tool_call_count: int) -> None:
        self._model_call_count.record(model_call_count, {"gen_ai.agent.name": agent})
        self._tool_call_count.record(tool_call_count, {"gen_ai.agent.name": agent})

    def _record_model_call(self, seconds: float, attributes: Mapping[str, Any]) -> None:
        call_attributes = _select_attributes(attributes, (*_MODEL_KEYS, "error.type"))
        self._model_duration.record(seconds, call_attributes)
        for name, histogram in self._token_histograms.items():
            histogram.record(attributes.get(f"gen_ai.usage.{name}", 0), call_attributes)
        for name, counter in self._token_counters.items():
            if token_count := attributes.get(f"gen_ai.usage.{name}"):
                counter_attributes = _select_attributes(attributes, _MODEL_KEYS)
                if name != "reasoning.output_tokens":
                    counter_attributes["gen_ai.token.modality"] = "unknown"
                counter.add(token_count, counter_attributes)


def _select_attributes(attributes: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: attributes[key] for key in keys if key in attributes}

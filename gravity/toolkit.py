"""The conventions for durations, back-off, names and text, for integrations that should behave as Gravity does."""

from gravity._runtime.backoff import Backoff
from gravity._signatures.names import build_tool_name as make_tool_name
from gravity._validation.json_data import replace_surrogates, to_seconds, truncate_text
from gravity._validation.suggestions import suggest_name

__all__ = ["Backoff", "make_tool_name", "replace_surrogates", "suggest_name", "to_seconds", "truncate_text"]

"""How a request is adjusted to a server: known from the model's name, or learned from an error response."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gravity.models._failures import Cause, Failure

_OUTPUT_FORMAT = (
    r"response_?format|output_config|output_format|text\.format|response.?mime.?type|schema|structured.output"
    r"|json.mode|grammar"
)
_REASONING = (
    r"signature|thinking|reasoning|extra_content|provider_specific_fields|encrypted.content|item with id|\bphase\b"
)


class Dialect(NamedTuple):
    """Switches for the parts of a request that some servers require or refuse.

    Attributes:
        enforces_output: The output schema is sent for the server to enforce. Otherwise it goes in the prompt.
        enforces_output_with_tools: That also holds for a request with tools.
        prompts_output: The schema goes in the prompt even if it is enforced.
        requests_reasoning: The request asks for reasoning to be included in the response.
        max_output_tokens: The server's limit, if it is below the default that Gravity would send.
    """

    enforces_output: bool = True
    enforces_output_with_tools: bool = True
    prompts_output: bool = False
    replays_reasoning: bool = True
    requests_reasoning: bool = True
    sends_stream_options: bool = True
    sends_cache_options: bool = True
    needs_signatures: bool = False
    needs_reasoning_content: bool = False
    needs_plain_schemas: bool = False
    needs_max_completion_tokens: bool = False
    max_output_tokens: int | None = None


def suggest_dialects(dialect: Dialect, failure: Failure) -> Iterator[Dialect]:
    """Variants of `dialect` that may avoid `failure`, the most likely first."""
    if failure.cause not in (Cause.INVALID_REQUEST, Cause.ATTACHMENT, Cause.MODEL_NOT_FOUND, Cause.CLIENT_ERROR):
        return
    if failure.mentions("stream_options"):
        yield dialect._replace(sends_stream_options=False)
    if failure.mentions("cache_?control|prompt_cache"):
        yield dialect._replace(sends_cache_options=False)
    if failure.mentions("max_completion_tokens"):
        yield dialect._replace(needs_max_completion_tokens=True)
    if match := re.search(r"max_tokens: [0-9]+ > ([0-9]{1,9})", failure.detail):
        yield dialect._replace(max_output_tokens=int(match[1]))
    if failure.mentions(_OUTPUT_FORMAT):
        yield dialect._replace(enforces_output=False)
    if failure.mentions(
        r"\binclude\b|include_?thoughts|thinking_?config|(thinking|encrypted content) is not supported"
    ):
        yield dialect._replace(requests_reasoning=False)
    if not failure.mentions("missing|must be passed"):
        if failure.mentions(_REASONING):
            yield dialect._replace(replays_reasoning=False, needs_signatures=False, needs_reasoning_content=False)
    elif failure.mentions("reasoning_content"):
        yield dialect._replace(needs_reasoning_content=True)
    elif failure.mentions("thought.?signature"):
        yield dialect._replace(needs_signatures=True)

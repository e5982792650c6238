"""The steps before and after a protocol's codec, which all protocols share: typed output and reasoning."""

import copy
from collections.abc import Callable
from typing import NamedTuple

from gravity.models._codecs.decoder import Decoder
from gravity.models._codecs.dialect import Dialect
from gravity.models._codecs.json_text import JsonObject
from gravity.models._codecs.output_schemas import OutputFormat, SchemaRules, adapt_output_schema
from gravity.models._codecs.replay import History, has_bound_chat_reasoning
from gravity.models._think_tags import split_think_tags
from gravity.models.base import ModelRequest, Reply, add_output_prompt


class Codec(NamedTuple):
    """A protocol. `name` marks the stored reasoning that only it can send back; chat completions has none."""

    name: str | None
    schema_rules: SchemaRules
    create_decoder: Callable[[], Decoder]


class Prompt(NamedTuple):
    """A request that is ready to be encoded.

    Attributes:
        output: The schema for the server to enforce, if any.
    """

    request: ModelRequest
    dialect: Dialect
    history: History
    output: OutputFormat | None

    @property
    def messages(self) -> list[JsonObject]:
        """The request's messages, with this model's own reasoning merged in."""
        return self.history.messages

    @property
    def is_streamed(self) -> bool:
        return self.request.on_text is not None or self.request.on_reasoning is not None

    def complete_reply(self, decoder: Decoder) -> Reply:
        """The decoded reply, with its reasoning to store, and its text in the shape of the original schema."""
        reply = decoder.build_reply()
        reply.native = self.history.record_reply(decoder)
        if self.output is not None and reply.finish == "stop":
            answer = _get_answer(reply)
            reply.text = reply.text.removesuffix(answer) + self.output.restore_text(answer)
        return reply

    def was_schema_ignored(self, reply: Reply) -> bool:
        """Whether the server accepted the schema, but answered in prose."""
        if self.output is None or self.dialect.prompts_output:
            return False
        is_answer = reply.finish == "stop" and not reply.calls
        return is_answer and not self.output.is_json(_get_answer(reply))


def _get_answer(reply: Reply) -> str:
    return split_think_tags(reply.text).answer


def prepare_prompt(request: ModelRequest, codec: Codec, dialect: Dialect, identity: str) -> Prompt:
    output = None
    if request.output_schema is not None:
        if _can_enforce_output(request, codec, dialect, identity):
            output = adapt_output_schema(request.output_schema, codec.schema_rules)
        if output is None:
            request = add_output_prompt(request)
        elif dialect.prompts_output:
            request = add_output_prompt(copy.replace(request, output_schema=output.get_prompt_schema()))
    history = History(identity, codec.name, request.messages, request.tools)
    if request.native and dialect.replays_reasoning:
        history.replay(request.native)
    return Prompt(request, dialect, history, output)


def _can_enforce_output(request: ModelRequest, codec: Codec, dialect: Dialect, identity: str) -> bool:
    if not dialect.enforces_output or (request.tools and not dialect.enforces_output_with_tools):
        return False
    # Thinking from a chat-completions route is bound to a system prompt that held the schema.
    return codec.name is None or not has_bound_chat_reasoning(identity, request.native)

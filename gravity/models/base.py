"""The model seam."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gravity._runtime.timeouts import Timeout
from gravity._validation.json_data import dump_json
from gravity.aliases import Json
from gravity.errors import ModelError
from gravity.models._think_tags import ThinkTagFilter, split_think_tags
from gravity.usage import Tokens

type OnText = Callable[[str | None], Awaitable[None]]
type OnReasoning = Callable[[str], Awaitable[None]]
type Finish = Literal["stop", "length", "refused"]


@dataclass(slots=True)
class ModelRequest:
    """What an agent asks of its model. The dicts are shared with later requests: copy before changing one.

    Attributes:
        agent: The agent's name.
        messages: Chat-completions messages that are valid for every provider.
        tools: Chat-completions tools. Send none if the list is empty.
        native: By index in `messages`, the `Reply.native` of this agent's earlier replies, from any model.
        on_text: Set in a stream. Await it with each piece of text, and with None to retract the text so far.
        on_reasoning: Set in a stream. Await it with each piece of the model's reasoning.
        output_schema: The JSON Schema of the agent's `output=`. See `Model.enforces_output`.
        is_first_call: True for the first model call of a run. A forced tool choice applies only to that call.
        session_id: The session's id. Only a hash of it is sent, as a prompt cache key.
        model: Set where there is middleware, which may replace it: the model that is going to be called.
    """

    agent: str
    messages: list[dict[str, Json]]
    tools: list[dict[str, Json]] = field(default_factory=list)
    native: dict[int, Json] = field(default_factory=dict, repr=False)
    on_text: OnText | None = field(default=None, repr=False, compare=False)
    on_reasoning: OnReasoning | None = field(default=None, repr=False, compare=False, kw_only=True)
    output_schema: dict[str, Json] | None = field(default=None, repr=False, kw_only=True)
    is_first_call: bool = field(default=True, repr=False, compare=False, kw_only=True)
    session_id: str = field(default="", repr=False, compare=False, kw_only=True)
    model: Model | None = field(default=None, repr=False, compare=False, kw_only=True)


class ToolCall(NamedTuple):
    """A call as the model made it. `arguments` is its text, valid JSON or not."""

    name: str
    arguments: str


@dataclass(slots=True)
class Reply:
    """A model's whole reply.

    Attributes:
        finish: `length` if the output limit cut it off, `refused` if the model or a content filter declined.
        model: The name to count the usage under. By default, that of the model that was called.
        native: JSON data that is stored with the reply and comes back in `ModelRequest.native`.
        provider: The provider whose prices apply. By default, that of the model that was called.
        omitted_attachments: A short description of each attachment that was sent as a placeholder.
        response_id: The provider's id of the response. It is for tracing, and is not stored, like the next two.
        response_model: The model that the provider says answered, such as a dated version.
        finish_reason: Why the response ended, in the provider's own terms.
    """

    text: str = ""
    calls: Sequence[ToolCall] = ()
    finish: Finish = "stop"
    usage: Tokens | None = None
    model: str | None = None
    native: Json = None
    provider: str | None = field(default=None, kw_only=True)
    omitted_attachments: Sequence[str] = field(default=(), kw_only=True)
    response_id: str | None = field(default=None, compare=False, kw_only=True)
    response_model: str | None = field(default=None, compare=False, kw_only=True)
    finish_reason: str | None = field(default=None, compare=False, kw_only=True)


class Model(ABC):
    """Subclass it to reach a model in your own way. One instance serves many sessions, threads and event loops."""

    name: str = "model"
    provider: str | None = None
    """The provider, spelled as the prefix of a plain model name, such as `anthropic`. None if it is unknown."""
    timeout: float | None = 600.0
    """Seconds for one `complete`, retries included."""
    enforces_output: bool = False
    """True if `complete` applies `request.output_schema`. Otherwise the schema is added to the system message."""

    @abstractmethod
    async def complete(self, request: ModelRequest) -> Reply:
        """Return the whole reply, or raise `ModelError`. Using `request.on_text` is optional."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def add_output_prompt(request: ModelRequest) -> ModelRequest:
    """`request` with its output schema at the end of the system message, unless it has none or is there already."""
    if request.output_schema is None:
        return request
    schema = dump_json(request.output_schema)
    prompt = f"Give your final answer as JSON only, with no other text. It must fit this JSON Schema: {schema}"
    messages = request.messages
    if messages and messages[0]["role"] == "system":
        instructions = messages[0]["content"]
        if instructions.endswith(prompt):
            return request
        prompt = f"{instructions}\n\n{prompt}".lstrip()
        messages = messages[1:]
        native = request.native
    else:
        native = {index + 1: data for index, data in request.native.items()}
    return copy.replace(request, messages=[{"role": "system", "content": prompt}, *messages], native=native)


async def call_model(model: Model, request: ModelRequest) -> Reply:
    """Call `model` within its timeout. Any exception in it becomes a `ModelError`."""
    if request.output_schema is not None and not model.enforces_output:
        request = add_output_prompt(request)
    try:
        with Timeout(model.timeout):
            if request.on_text is None and request.on_reasoning is None:
                reply = await model.complete(request)
                if "<think>" in reply.text:
                    reply = copy.replace(reply, text=split_think_tags(reply.text).answer)
            else:
                reply = await _stream_reply(model, request)
            if reply.model is None:
                reply.model = model.name
            if reply.provider is None:
                reply.provider = model.provider
            return reply
    except ModelError, AssertionError:
        raise
    except Exception as error:
        raise ModelError(f"Model {model.name!r} raised {type(error).__name__}. Call resume() to try again.") from error
    raise ModelError(
        f"Model {model.name!r} timed out after {model.timeout:g} s. Call resume() to try again.", retryable=True
    )


async def _stream_reply(model: Model, request: ModelRequest) -> Reply:
    """Call `model`, and send a leading `<think>` block to `on_reasoning` in place of `on_text`."""
    tag_filter = None
    if request.on_text is not None:
        tag_filter = ThinkTagFilter(request.on_text, request.on_reasoning)
        request = copy.replace(request, on_text=tag_filter.send)
    reply = await model.complete(request)
    if tag_filter is not None and tag_filter.has_buffered_text:
        await tag_filter.flush()
    if "<think>" not in reply.text:
        return reply
    reasoning, answer = split_think_tags(reply.text)
    is_reasoning_sent = tag_filter is not None and tag_filter.has_found_block
    if reasoning and request.on_reasoning is not None and not is_reasoning_sent:
        await request.on_reasoning(reasoning)
    return copy.replace(reply, text=answer)

"""One model call: its attempts, retries, adaptations to the server and continuations."""

import copy
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Hashable, Iterable
from decimal import Decimal
from functools import cached_property
from typing import ClassVar, NamedTuple

import anyio

from gravity._runtime.backoff import Backoff
from gravity.aliases import Json
from gravity.models._codecs.attachments import Attachment, find_attachments, replace_attachments
from gravity.models._codecs.decoder import Decoder
from gravity.models._codecs.dialect import Dialect, suggest_dialects
from gravity.models._codecs.json_text import JsonObject
from gravity.models._codecs.prompt import Codec, Prompt, prepare_prompt
from gravity.models._failures import Cause, Failure
from gravity.models._transport.attachment_search import AttachmentSearch, may_be_caused_by_attachment
from gravity.models._transport.endpoints import Endpoint
from gravity.models._transport.errors import create_error
from gravity.models._transport.rate_limits import rate_limits
from gravity.models._transport.streaming import DeltaStream, OnDeltas
from gravity.models.base import ModelRequest, Reply
from gravity.usage import Tokens

logger = logging.getLogger("gravity.models")

BACKOFF = Backoff(initial=0.5, maximum=8.0, jitter=0.5)
MAX_RETRY_AFTER = 60.0
_MAX_ADAPTATIONS = 4
_MAX_CONTINUATIONS = 10
_MAX_CACHE_ENTRIES = 4096


class CallSettings(NamedTuple):
    timeout: float | None
    retries: int
    images: bool | None
    max_concurrency: int | None


class Transport(ABC):
    """What a call needs from its model, and what calls have learned about the model's server."""

    _codec: ClassVar[Codec]

    def __init__(self) -> None:
        self._learned_dialects: dict[Hashable, Dialect] = {}
        self._refused_attachments: dict[Hashable, frozenset[Hashable]] = {}

    @abstractmethod
    def _get_initial_dialect(self) -> Dialect:
        """What is known of the server before it is called."""

    @abstractmethod
    def _build_body(self, prompt: Prompt) -> JsonObject:
        """The body of the request."""

    @abstractmethod
    async def _send_body(
        self, endpoint: Endpoint, body: JsonObject, decoder: Decoder, on_deltas: OnDeltas | None
    ) -> None:
        """Send `body` once and feed the response to `decoder`, or raise `Failure`."""

    @abstractmethod
    def _list_secrets(self, endpoint: Endpoint) -> Iterable[str]:
        """What must not appear in an error."""

    def _can_send(self, attachment: Attachment) -> bool:
        """False if the protocol has no form for `attachment`."""
        return True

    def _is_known_unreadable(self, attachment: Attachment) -> bool:
        """True if the model is known not to read this kind of attachment."""
        return False

    @cached_property
    def _initial_dialect(self) -> Dialect:
        return self._get_initial_dialect()

    def _get_dialect(self, endpoint: Endpoint, request: ModelRequest) -> Dialect:
        if self._learned_dialects and (dialect := self._learned_dialects.get(_get_dialect_key(endpoint, request))):
            return dialect
        return self._initial_dialect

    def _remember_dialect(self, endpoint: Endpoint, request: ModelRequest, dialect: Dialect) -> None:
        if not dialect.replays_reasoning:  # a property of one conversation, not of the server
            return
        _store_bounded(self._learned_dialects, _get_dialect_key(endpoint, request), dialect)

    def _get_refused_attachments(self, endpoint: Endpoint, session_id: str) -> frozenset[Hashable]:
        """The fingerprints of the attachments that the server refused in this session."""
        return self._refused_attachments.get((endpoint.key, session_id), frozenset())

    def _remember_refused_attachments(self, endpoint: Endpoint, session_id: str, refused: list[Attachment]) -> None:
        if session_id:
            known = self._get_refused_attachments(endpoint, session_id)
            fingerprints = known.union(attachment.get_fingerprint() for attachment in refused)
            _store_bounded(self._refused_attachments, (endpoint.key, session_id), fingerprints)


def _get_dialect_key(endpoint: Endpoint, request: ModelRequest) -> Hashable:
    return (endpoint.key, repr(request.output_schema), bool(request.tools))


def _store_bounded[T](cache: dict[Hashable, T], key: Hashable, value: T) -> None:
    if len(cache) >= _MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value


class RemoteCall:
    """The state of one `Model.complete`."""

    def __init__(self, transport: Transport, endpoint: Endpoint, settings: CallSettings, request: ModelRequest) -> None:
        self._transport = transport
        self._endpoint = endpoint
        self._settings = settings
        self._request = request
        self._deadline = math.inf if settings.timeout is None else time.monotonic() + settings.timeout
        self._dialect = transport._get_dialect(endpoint, request)
        self._stream = DeltaStream(request) if request.on_text or request.on_reasoning else None
        self._retry_count = 0
        self._usage: Tokens | None = None
        self._is_probing = False

    async def run(self) -> Reply:
        try:
            attachments = find_attachments(self._request.messages)
            if attachments:
                reply = await self._send_with_attachments(attachments)
            else:
                reply = await self._send_with_retries(self._request)
        except Failure as error:
            failure = error
        else:
            reply.usage = self._usage
            if self._stream is not None:
                await self._stream.replace_text(reply.text)
            return reply
        # Raised outside the handler, so that the server's text is not chained to it.
        secrets = self._transport._list_secrets(self._endpoint)
        conversation = [self._request.messages, list(self._request.native.values())]
        raise create_error(failure, self._endpoint, self._retry_count + 1, secrets, conversation)

    async def _send_with_attachments(self, attachments: list[Attachment]) -> Reply:
        omitted = self._list_unsendable(attachments)

        def send_without(refused: list[Attachment]) -> Awaitable[Reply]:
            messages = replace_attachments(self._request.messages, omitted + refused)
            return self._send_with_retries(copy.replace(self._request, messages=messages))

        try:
            reply = await send_without([])
        except Failure as failure:
            omitted_set = set(omitted)
            sent = [attachment for attachment in attachments if attachment not in omitted_set]
            if self._settings.images or not sent or not may_be_caused_by_attachment(failure):
                raise
            self._is_probing = True
            search = AttachmentSearch(sent, failure, send_without)
            reply = await search.run()
            logger.warning("Model %s refused %d attachment(s).", self._endpoint.label, len(search.refused))
            self._transport._remember_refused_attachments(self._endpoint, self._request.session_id, search.refused)
            omitted += search.refused
        reply.omitted_attachments = [attachment.describe() for attachment in omitted]
        return reply

    def _list_unsendable(self, attachments: list[Attachment]) -> list[Attachment]:
        """The attachments that are replaced without asking the server."""
        transport = self._transport
        if self._settings.images is False:
            return list(attachments)
        if self._settings.images:
            if not all(map(transport._can_send, attachments)):
                raise Failure(Cause.ATTACHMENT)
            return []
        refused = transport._get_refused_attachments(self._endpoint, self._request.session_id)
        return [
            attachment
            for attachment in attachments
            if not transport._can_send(attachment)
            or transport._is_known_unreadable(attachment)
            or (refused and attachment.get_fingerprint() in refused)
        ]

    async def _send_with_retries(self, request: ModelRequest) -> Reply:
        dialects = [self._dialect]
        while True:
            prompt = prepare_prompt(request, self._transport._codec, dialects[-1], self._endpoint.identity)
            body = self._transport._build_body(prompt)
            try:
                reply = await self._attempt(prompt, body)
            except Failure as failure:
                if self._stream is not None:
                    await self._stream.replace_text("")
                if dialect := self._find_next_dialect(request, failure, body, dialects):
                    dialects.append(dialect)
                else:
                    await self._back_off(failure)
            else:
                self._learn(dialects[-1], prompt, reply)
                return reply

    def _find_next_dialect(
        self, request: ModelRequest, failure: Failure, body: JsonObject, tried: list[Dialect]
    ) -> Dialect | None:
        """An untried dialect that changes what the server objected to."""
        if len(tried) > _MAX_ADAPTATIONS:
            return None
        for dialect in suggest_dialects(tried[-1], failure):
            prompt = prepare_prompt(request, self._transport._codec, dialect, self._endpoint.identity)
            if dialect not in tried and self._transport._build_body(prompt) != body:
                return dialect
        return None

    def _learn(self, dialect: Dialect, prompt: Prompt, reply: Reply) -> None:
        if prompt.was_schema_ignored(reply):
            dialect = dialect._replace(prompts_output=True)
        if dialect is not self._dialect:
            self._dialect = dialect
            self._transport._remember_dialect(self._endpoint, self._request, dialect)

    async def _back_off(self, failure: Failure) -> None:
        """Wait until the next attempt, or raise `failure`. A wait that would outlast the timeout is not begun."""
        delay = failure.retry_after
        if delay is None:
            delay = BACKOFF.get_delay(self._retry_count)
        can_wait = delay <= MAX_RETRY_AFTER and time.monotonic() + delay < self._deadline
        if not failure.retryable or self._retry_count >= self._settings.retries or not can_wait:
            raise failure
        self._retry_count += 1
        logger.info(
            "Model %s failed (%s); retry %d in %.1f s.", self._endpoint.label, failure, self._retry_count, delay
        )
        if failure.retry_after is None:  # otherwise the next attempt waits, as all calls to the endpoint do
            await anyio.sleep(delay)

    async def _attempt(self, prompt: Prompt, body: JsonObject) -> Reply:
        on_deltas: OnDeltas | None = None
        if self._stream is not None and not self._is_probing:
            is_wrapped = prompt.output is not None and prompt.output.is_wrapped
            on_deltas = self._stream.send_reasoning if is_wrapped else self._stream.send
        decoder = self._transport._codec.create_decoder()
        next_body: JsonObject | None = body
        usage = None
        for _ in range(_MAX_CONTINUATIONS + 1):
            if next_body is None:
                break
            decoder.begin_response()
            if self._settings.max_concurrency is None:
                await self._exchange(next_body, decoder, on_deltas)
            else:
                async with rate_limits.get().get_limiter(self._endpoint.key, self._settings.max_concurrency):
                    await self._exchange(next_body, decoder, on_deltas)
            next_body = decoder.end_response(body)
            usage = _add_tokens(usage, decoder.usage)
        self._usage = _add_tokens(self._usage, usage)
        return prompt.complete_reply(decoder)

    async def _exchange(self, body: JsonObject, decoder: Decoder, on_deltas: OnDeltas | None) -> None:
        """Send `body` once no `Retry-After` holds the endpoint back."""
        limits = rate_limits.get()
        if delay := limits.get_delay(self._endpoint.key):
            if time.monotonic() + delay >= self._deadline:
                raise Failure(Cause.RATE_LIMIT, status=429, retry_after=delay)
            await limits.wait(self._endpoint.key)
        try:
            await self._transport._send_body(self._endpoint, body, decoder, on_deltas)
        except Failure as failure:
            if failure.retryable and failure.retry_after and failure.retry_after <= MAX_RETRY_AFTER:
                limits.block(self._endpoint.key, failure.retry_after)
            raise


def _add_tokens(first: Tokens | None, second: Tokens | None) -> Tokens | None:
    """The usage of two requests that produced one reply."""
    if first is None or second is None:
        return first or second
    total: Json = dict(first)
    addend: Json = second
    for name, count in addend.items():
        if name != "cost" and count is not None:
            total[name] = (total.get(name) or 0) + count
    if total.get("cost") and addend.get("cost"):
        total["cost"] = format(Decimal(total["cost"]) + Decimal(addend["cost"]), "f")
    result: Tokens = total
    return result

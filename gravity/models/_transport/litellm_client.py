"""One request through litellm, with the provider's own finish reason, usage and errors."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator
from typing import Any

from pydantic_core import from_json
lazy import aiohttp
lazy import httpx
lazy from litellm.litellm_core_utils.streaming_handler import calculate_total_usage

from gravity._runtime import portal
from gravity._validation.json_data import copy_json
from gravity.aliases import Json
from gravity.models._codecs.chat_decoder import ChatDecoder, read_usage
from gravity.models._codecs.json_text import JsonObject, encode_json
from gravity.models._failures import Cause, Failure, classify_error
from gravity.models._transport.litellm_loader import litellm_loader, register_exit_hook
from gravity.models._transport.streaming import OnDeltas
lazy from gravity.models._transport.http import classify_connection_error

_CAUSES_BY_EXCEPTION = {
    "ContextWindowExceededError": Cause.CONTEXT_OVERFLOW,
    "ContentPolicyViolationError": Cause.CONTENT_FILTER,
    "BudgetExceededError": Cause.QUOTA,
}


async def send_request(body: JsonObject, timeout: float, decoder: ChatDecoder, on_deltas: OnDeltas | None) -> None:
    # litellm changes what it is given.
    arguments = {
        key: _copy_messages(value) if key in ("messages", "tools") else copy_json(value) for key, value in body.items()
    }
    arguments.update(max_retries=0, num_retries=0, timeout=timeout)
    # Always on the background loop: litellm has one logging queue for the process, and leaks a socket for each loop.
    if on_deltas is None:
        await portal.run_on_portal(lambda _: _call_litellm(arguments, decoder, None))
    else:
        await portal.run_on_portal(lambda send: _call_litellm(arguments, decoder, send), on_deltas)


def _copy_messages(items: Json) -> Json:
    """A deep copy of messages or tools that litellm can encode, also after it has parsed the calls' arguments."""
    items = from_json(encode_json(items))
    for item in items:
        for call in item.get("tool_calls") or ():
            if "\\u" in (arguments := call["function"]["arguments"]):
                call["function"]["arguments"] = encode_json(json.loads(arguments)).decode()
    return items


async def _call_litellm(arguments: dict[str, Any], decoder: ChatDecoder, on_deltas: OnDeltas | None) -> None:
    litellm: Any = litellm_loader.value
    register_exit_hook(asyncio.get_running_loop())
    try:
        response = await litellm.acompletion(**arguments)
        if arguments.get("stream"):
            await _read_stream(response, decoder, on_deltas)
        else:
            document = response.model_dump(warnings=False)
            with decoder.check_shape():
                decoder.add_document(document)
            _read_native_finish(response.choices[0], decoder)
    except Failure:
        raise
    except Exception as error:
        raise _classify_exception(error) from None


def _read_native_finish(choice: Any, decoder: ChatDecoder) -> None:
    """litellm reports a failed generation as `stop`, and keeps the provider's reason aside."""
    fields = (choice.model_extra or {}).get("provider_specific_fields") or vars(choice).get("provider_specific_fields")
    if fields and (reason := fields.get("native_finish_reason")):
        decoder.add_finish_reason(reason)


async def _read_stream(stream: Any, decoder: ChatDecoder, on_deltas: OnDeltas | None) -> None:
    flush_task = None

    async def flush(send: OnDeltas) -> None:
        await send(decoder.take_deltas())

    _skip_empty_events(stream.completion_stream)
    # The provider's usage is read below. To add a usage chunk of its own, litellm would build the whole reply twice.
    stream.sent_stream_usage = True
    try:
        async for chunk in stream:
            if chunk.choices:
                _read_choice(chunk.choices[0], decoder)
                decoder.identify_response(chunk.id, chunk.model)
            # Waking the caller's thread is costly, so what arrived together crosses together.
            if on_deltas is not None and decoder.deltas and (flush_task is None or flush_task.done()):
                flush_task = asyncio.create_task(flush(on_deltas))
    except Failure:
        raise
    except Exception as error:
        # After the finish reason, a broken connection loses only the usage.
        is_disconnect = _classify_exception(error).cause in (Cause.TRUNCATED_STREAM, Cause.DISCONNECTED)
        if not is_disconnect or not stream.received_finish_reason:
            raise
    finally:
        await stream.aclose()
        if flush_task is not None:
            await flush_task
    _read_stream_end(stream, decoder)


def _read_choice(choice: Any, decoder: ChatDecoder) -> None:
    delta = vars(choice.delta) | (choice.delta.model_extra or {})
    if delta.get("tool_calls"):
        delta = choice.delta.model_dump(warnings=False)
    with decoder.check_shape():
        decoder.add_event({"choices": [{"delta": delta, "finish_reason": choice.finish_reason}]})
    if choice.finish_reason:
        _read_native_finish(choice, decoder)


def _read_stream_end(stream: Any, decoder: ChatDecoder) -> None:
    """litellm invents a finish reason and a usage if the provider sent none, so look at what it received."""
    reason = stream.received_finish_reason or stream.intermittent_finish_reason
    if reason:
        decoder.add_finish_reason(reason)
    elif not stream.received_any_finish_reason and not stream.is_mock:
        raise Failure(Cause.TRUNCATED_STREAM)
    if usage_chunks := [chunk for chunk in stream.chunks if getattr(chunk, "usage", None)]:
        decoder.usage = read_usage(calculate_total_usage(usage_chunks).model_dump(warnings=False))


def _skip_empty_events(source: Any) -> None:
    """OpenAI's client, which litellm uses for some providers, would take an event without data for broken JSON."""
    if iterate_events := getattr(source, "_iter_events", None):

        async def iterate_events_with_data() -> AsyncIterator[Any]:
            async with contextlib.aclosing(iterate_events()) as events:
                async for event in events:
                    if event.data.strip():
                        yield event

        source._iter_events = iterate_events_with_data


def _list_causes(error: BaseException) -> list[BaseException]:
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__ or getattr(link, "original_exception", None)
    return chain


def _classify_exception(error: Exception) -> Failure:
    """litellm gives one class and status to errors of the server, of the connection and of its own conversions."""
    chain = _list_causes(error)
    class_names = {type(link).__name__ for link in chain}
    detail = re.sub(r"^((litellm\.)?\w+(Error|Exception)\w*( -|:) *)+", "", str(getattr(error, "message", error)))
    for link in chain:
        if isinstance(link, aiohttp.ClientError):
            return classify_connection_error(link)
    if any(isinstance(link, httpx.TransportError) for link in chain):
        return Failure(Cause.TRUNCATED_STREAM if "finish_reason" in detail else Cause.DISCONNECTED)
    status = getattr(error, "status_code", None)
    status = status if type(status) is int else None
    codes = " ".join(str(getattr(link, "code", None) or "") for link in chain)
    headers = httpx.Headers(getattr(error, "litellm_response_headers", None) or {})
    failure = classify_error(status, detail, headers)
    if (cause := classify_error(status, codes).cause) in (Cause.QUOTA, Cause.CONTENT_FILTER, Cause.FAILED_GENERATION):
        return Failure(cause, detail, status=status)
    for class_name, cause in _CAUSES_BY_EXCEPTION.items():
        if class_name in class_names:
            return Failure(cause, detail, status=status)
    if failure.mentions("ended before a finish_reason"):
        return Failure(Cause.TRUNCATED_STREAM)
    if failure.mentions("Empty or invalid response"):
        return Failure(Cause.NOT_JSON)
    if "JSONDecodeError" in class_names:
        return Failure(Cause.MALFORMED_REPLY)
    if failure.cause is Cause.SERVER_ERROR and (status is None or type(error).__name__ == "APIConnectionError"):
        return Failure(Cause.CLIENT_ERROR, detail)
    if failure.cause is Cause.API_KEY and status == 500:  # litellm found no key, and sent nothing
        return Failure(Cause.API_KEY, detail)
    return failure

"""Calls to one endpoint share a `Retry-After`, and `max_concurrency=` caps them."""

import threading

import anyio
import pytest

from gravity import Fallback
from gravity._runtime import portal
from tests.helpers import WAIT_TIMEOUT
from tests.models.conftest import capture_error, make_chat_model, send_message
from tests.models.fakes import DISCONNECT, error_response, json_response, reply_with
from tests.models.providers import Gemini


async def test_another_call_to_the_endpoint_waits_too(make_model, server, delays):
    server.script = [error_response(429, retry_after="30"), reply_with("Hi")]
    await capture_error(make_model(server.url, retries=0))
    await send_message(make_model(server.url, "other-model"))
    await send_message(make_model(server.url, api_key="other-key"))
    assert delays == []
    await send_message(make_model(server.url))
    await send_message(make_model(server.url))
    assert len(delays) == 1 and 20 < delays[0] <= 33


async def test_a_call_whose_timeout_is_shorter_than_the_wait_sends_nothing(server, delays):
    server.script = [error_response(429, retry_after="30")]
    await capture_error(make_chat_model(server.url, retries=0))
    error = await capture_error(make_chat_model(server.url, timeout=5))
    assert (error.retryable, error.status, len(server.requests), delays) == (True, 429, 1, [])


async def test_a_fallback_member_without_retries_is_skipped_during_the_wait(server, delays):
    server.script = [error_response(429, retry_after="30"), reply_with("Hi")]
    model = Fallback(make_chat_model(server.url, retries=0), make_chat_model(server.url, "backup"))
    assert [(await send_message(model)).model for _ in range(2)] == ["backup", "backup"]
    assert (len(server.requests), delays) == (3, [])


async def test_geminis_wait_is_read_from_the_body(delays):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "17s"}]
    error = {"code": 429, "message": "You exceeded your current quota.", "details": details}
    with Gemini(json_response({"error": error}, 429), "Hi") as server:
        await send_message(server.make_direct_model())
    assert 10 < delays[0] < 19


async def test_max_concurrency_caps_calls_across_models_and_threads(make_model, server):
    lock = threading.Lock()
    barrier = threading.Barrier(3, timeout=WAIT_TIMEOUT)
    counts = [0]

    def respond(request):
        with lock:
            counts.append(counts[-1] + 1)
        barrier.wait()
        with lock:
            counts.append(counts[-1] - 1)
        return reply_with("Hi")(request)

    def call_model():
        return send_message(make_model(server.url, max_concurrency=3))

    server.script = [respond]
    async with anyio.create_task_group() as group:
        for _ in range(6):
            group.start_soon(call_model)
            group.start_soon(anyio.to_thread.run_sync, portal.run_sync, call_model)
    assert (max(counts), len(server.requests)) == (3, 12)


@pytest.mark.parametrize("waiter_count", [1, 5])
async def test_cancelled_calls_release_their_slots(server, waiter_count):
    arrived = threading.Event()
    release = threading.Event()
    server.script = [lambda _: (arrived.set(), release.wait(WAIT_TIMEOUT), DISCONNECT)[-1], reply_with("Hi")]
    model = make_chat_model(server.url, max_concurrency=1, timeout=WAIT_TIMEOUT)
    async with anyio.create_task_group() as group:
        for _ in range(waiter_count + 1):
            group.start_soon(send_message, model)
        await anyio.to_thread.run_sync(arrived.wait)
        group.cancel_scope.cancel()
    release.set()
    assert (await send_message(model)).text == "Hi"

"""Loops, threads, forks, exit, and the environment."""

import os
import ssl
import subprocess
import sys
import textwrap
import threading
import uuid
from pathlib import Path

import anyio
import pytest
import trustme

from gravity.errors import ModelError
from tests.models.conftest import TextCollector, make_chat_model, make_litellm_model, send_message
from tests.models.fakes import FakeServer, make_chunk, reply_with, stream_response
from tests.models.providers import Anthropic, Gemini, OpenAI, Responses

PRELUDE = """
import asyncio, gc, os, sys, threading, trio
from gravity._runtime import portal
from gravity.models.base import ModelRequest, call_model
from gravity import OpenAICompatible
from gravity.models.fallback import Fallback
from gravity.models.litellm import LiteLLM

def allow_loopback_only(event, args):
    if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
        print("Tried to reach", args[0], file=sys.stderr)
        raise OSError("loopback only")
sys.addaudithook(allow_loopback_only)

url = sys.argv[1]
chat_model = OpenAICompatible("fake", base_url=url)
litellm_model = LiteLLM("openai/gpt-4.1", api_base=url, api_key="fake-key")
model = globals()[sys.argv[2].removeprefix("make_")]

async def discard_text(text): pass

async def send_messages():
    for on_text in (None, discard_text):
        reply = await call_model(model, ModelRequest("Agent", [{"role": "user", "content": "Hello"}], on_text=on_text))
        assert reply.text == "Hi"
"""


def run_program(program, server, make_model, directory=None):
    """Run a program in a new process, which must succeed and print nothing."""
    server.script = server.script or [reply_with("Hi")]
    settings = {name: value for name, value in os.environ.items() if not name.startswith(("LITELLM", "TIKTOKEN"))}
    settings["PYTHONPATH"] = str(Path(__file__).parents[2])
    command = [sys.executable, "-W", "default::ResourceWarning", "-c", PRELUDE + textwrap.dedent(program)]
    done = subprocess.run(
        [*command, server.url, make_model.__name__],
        capture_output=True,
        text=True,
        env=settings,
        cwd=directory,
        timeout=200,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_any_loop_and_thread_works_and_leaves_nothing_behind(server, make_model, tmp_path):
    (tmp_path / ".env").write_text("FROM_DOT_ENV=1")
    program = """
        Fallback("openai/gpt-4.1", chat_model)
        assert not {"litellm", "aiohttp"} & sys.modules.keys()
        environment = dict(os.environ)
        asyncio.run(send_messages())
        trio.run(send_messages)
        portal.run_sync(send_messages)
        async def notebook():
            portal.run_sync(send_messages)
        asyncio.run(notebook())
        files = len(os.listdir("/dev/fd"))
        for _ in range(10):
            asyncio.run(send_messages())
            portal.run_sync(send_messages)
        assert len(os.listdir("/dev/fd")) <= files + 1
        threads = [threading.Thread(target=lambda: asyncio.run(send_messages())) for _ in range(4)]
        threads += [threading.Thread(target=portal.run_sync, args=[send_messages]) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        gc.collect()
        assert dict(os.environ) == environment, os.environ.keys() - environment.keys()
        assert ("litellm" in sys.modules) == (model is litellm_model)
    """
    run_program(program, server, make_model, tmp_path)
    assert len(server.requests) == 2 * 32


def test_litellm_starts_in_a_clean_environment_without_setting_its_variables(server, tmp_path):
    (tmp_path / ".env").write_text("FROM_DOT_ENV=1")
    program = """
        written = set()
        sys.addaudithook(lambda event, args: event == "os.putenv" and written.add(args[0]))
        getenv = os.getenv
        asyncio.run(send_messages())
        model = LiteLLM("anthropic/claude-sonnet-5-6", api_base="ANTHROPIC_URL", api_key="fake-key")
        asyncio.run(send_messages())
        assert written <= {b"TIKTOKEN_CACHE_DIR"}, written  # litellm's own
        assert os.getenv is getenv and not {"FROM_DOT_ENV", "TIKTOKEN_CACHE_DIR"} & os.environ.keys()

        from gravity.models._resolve import is_litellm_configured
        assert not is_litellm_configured()
    """
    with Anthropic("Hi") as claude:
        run_program(program.replace("ANTHROPIC_URL", claude.origin), server, make_litellm_model, tmp_path)
    assert len(server.requests) == len(claude.requests) == 2


def test_plain_names_load_neither_litellm_nor_an_sdk():
    program = """
        from gravity.models._resolve import resolve_model
        os.environ.update(OPENAI_API_KEY="k", ANTHROPIC_API_KEY="k", GEMINI_API_KEY="k")
        os.environ.update(OPENAI_BASE_URL=url, ANTHROPIC_BASE_URL=url, GEMINI_API_BASE=url)
        model = resolve_model("{name}")
        asyncio.run(send_messages())
        assert not {{"litellm", "openai", "anthropic", "google.genai", "httpx"}} & sys.modules.keys()
    """
    for provider in (OpenAI, Responses, Anthropic, Gemini):
        with provider("Hi") as server:
            run_program(program.format(name=provider.name), server, make_chat_model)
        assert len(server.requests) == 2


def test_litellm_fetches_no_tokenizer(server):
    program = """
        for name in ("groq/llama-3.3-70b-versatile", "openai/gpt-6.1-terra", "openrouter/anthropic/claude-sonnet-5.6"):
            model = LiteLLM(name, api_base=url, api_key="fake-key")
            asyncio.run(send_messages())
    """
    run_program(program, server, make_chat_model)


def test_loops_that_were_closed_without_notice(server):
    program = """
        import warnings
        warnings.filterwarnings("ignore", "unclosed (transport|<socket)")  # only their own loop could have closed them
        for _ in range(3):
            loop = asyncio.new_event_loop()
            loop.run_until_complete(send_messages())
            loop.close()
        gc.collect()
        assert len([each for each in gc.get_objects() if isinstance(each, asyncio.AbstractEventLoop)]) == 1
    """
    run_program(program, server, make_chat_model)


def test_exit_with_a_loop_that_was_never_shut_down(server):
    run_program("loop = asyncio.new_event_loop(); loop.run_until_complete(send_messages())", server, make_chat_model)
    assert server.wait_until_idle()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_has_its_own_connections_and_leaves_the_parents_alone(server, make_model):
    program = """
        import warnings
        warnings.filterwarnings("ignore", ".*fork.*")
        model.retries, model.timeout = 0, 60
        with asyncio.Runner() as runner:
            runner.run(send_messages())
            portal.run_sync(send_messages)
            if os.fork() == 0:
                runner.close = lambda: None  # the loop is the parent's
                asyncio.run(send_messages())
                portal.run_sync(send_messages)
                gc.collect()
                sys.exit()
            assert os.wait()[1] == 0
            runner.run(send_messages())
            portal.run_sync(send_messages)
    """
    run_program(program, server, make_model)
    before, child, after = ({each.port for each in server.requests[at : at + 4]} for at in (0, 4, 8))
    assert not child & (before | after)
    assert before & after


async def test_models_built_for_each_request_share_a_connection(make_model, server):
    server.script = [reply_with("Hi")]
    for _ in range(3):
        await send_message(make_model(server.url))
    assert len({request.port for request in server.requests}) == 1


async def test_a_stream_leaves_its_connection_fit_for_reuse(server):
    server.script = [reply_with("Hi")]
    for _ in range(3):
        await send_message(make_chat_model(server.url), collector=TextCollector())
    assert len({request.port for request in server.requests}) == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_concurrent_calls_are_not_capped(make_model, server, anyio_backend):
    count = 120 if make_model is make_chat_model else 510  # just over aiohttp's and litellm's own caps
    barrier = threading.Barrier(count, timeout=120)
    server.script = [lambda request: (barrier.wait(), reply_with("Hi")(request))[1]]
    async with anyio.create_task_group() as group:
        for _ in range(count):
            group.start_soon(send_message, make_model(server.url, retries=0))
    assert len({request.port for request in server.requests}) == count


async def test_cancelling_a_stream_closes_its_connection(model, server):
    server.script = [
        stream_response(make_chunk(content="One"), make_chunk(content="Two"), lambda connection: connection.recv(1))
    ]
    with anyio.CancelScope() as scope:

        async def cancel_scope(_):
            scope.cancel()

        await send_message(model, collector=cancel_scope)
    assert scope.cancelled_caught
    assert await anyio.to_thread.run_sync(server.wait_until_idle)


@pytest.fixture
def environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("SSL_CERT"):
            monkeypatch.delenv(name)
    return monkeypatch


@pytest.fixture
def make_uncached_model(make_model):
    """litellm keeps a client, with the settings of its first use, for each key and address; and ports are reused."""
    return lambda url: make_model(url, api_key=uuid.uuid4().hex)


async def test_ssl_cert_file(make_uncached_model, environment, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with FakeServer(reply_with("Hi"), tls=context) as untrusted, FakeServer(reply_with("Hi"), tls=context) as trusted:
        with pytest.raises(ModelError, match="SSL_CERT_FILE"):
            await send_message(make_uncached_model(untrusted.url))
        environment.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert (await send_message(make_uncached_model(trusted.url))).text == "Hi"


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
async def test_proxy_variables(make_uncached_model, environment, variable):
    with (
        FakeServer(reply_with("Proxy")) as proxy,
        FakeServer(reply_with("Hi")) as far,
        FakeServer(reply_with("Hi")) as near,
    ):
        environment.setenv(variable, proxy.origin.replace("//", "//user:pw@"))
        assert (await send_message(make_uncached_model(far.url))).text == "Proxy"
        environment.setenv("NO_PROXY", "127.0.0.1")
        assert (await send_message(make_uncached_model(near.url))).text == "Hi"
    [request] = proxy.requests
    assert (request.path, request.headers["proxy-authorization"]) == (
        f"{far.url}/chat/completions",
        "Basic dXNlcjpwdw==",
    )

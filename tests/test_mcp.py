import base64
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import anyio
import httpx2
import pytest
from mcp import MCPError, StdioServerParameters, types
from mcp.server import MCPServer, Server

from gravity import Agent, Answer, Approve, ConfigError, InvalidAnswerError, Team, ToolError
from gravity.errors import OutcomeUnknownError
from gravity.mcp import MCPConnectionError, MCPTools
from gravity.testing import ScriptedModel, call, record
from tests.helpers import get_offered_tools, get_pending_id, get_request, get_tool_results, make_agent, wait_until
from tests.mcp_server import TOKEN, build_interactive_server, build_server

COMMAND = [sys.executable, Path(__file__).with_name("mcp_server.py")]
HEADERS = {"Authorization": f"Bearer {TOKEN}"}


@contextlib.contextmanager
def run_http_server(port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        process = subprocess.Popen([*COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()])
        port = listener.getsockname()[1]
    try:
        yield f"http://127.0.0.1:{port}", port, process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def url():
    with run_http_server() as (address, _, _):
        yield address


@pytest.fixture
def unused_address():
    """The address of a port that is bound and not listening."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


def make_server(names, result=None, page=100, schema=None):
    """A low-level server whose tools return their own names, or `result` if it is given."""

    async def list_tools(ctx, params):
        start = int(params.cursor or 0) if params else 0
        tools = [types.Tool(name=n, input_schema=schema or {"type": "object"}) for n in names[start : start + page]]
        return types.ListToolsResult(tools=tools, next_cursor=str(start + page) if start + page < len(names) else None)

    async def call_tool(ctx, params):
        if isinstance(result, Exception):
            raise result
        return result or types.CallToolResult(content=[types.TextContent(text=params.name)])

    return Server("low", on_list_tools=list_tools, on_call_tool=call_tool)


async def run_calls(tools, *steps):
    agent = Agent("A", model=ScriptedModel([*steps, "Done."]), tools=tools)
    with record(agent) as events:
        assert (await agent.run("Go.")).output == "Done."
    return events.of("tool_finished")


def make_blob(data, mime_type):
    contents = types.BlobResourceContents(uri="file:///report.pdf", blob=base64.b64encode(data), mime_type=mime_type)
    return types.EmbeddedResource(resource=contents)


def index_by_name(tools):
    return {item.name: item for item in tools}


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize("transport", ["in-process", "stdio", "http", "legacy-http"])
async def test_a_servers_tools_are_ordinary_tools(transport, url):
    source = {"in-process": build_server(), "stdio": COMMAND, "http": f"{url}/mcp", "legacy-http": f"{url}/legacy"}[
        transport
    ]
    headers = HEADERS if "http" in transport else None
    async with MCPTools(source, headers=headers, options={"hang": {"timeout": 0.1}}) as tools:
        hang, added, weather, picture, refused, invalid, *parallel = await run_calls(
            tools,
            call("hang"),
            call("add", a=2, b=3),
            call("weather", city="Oslo"),
            call("picture", size=2_000_000),
            call("refuse"),
            call("add", a="two"),
            [call("add", a=n, b=0) for n in range(20)],
        )
    assert index_by_name(tools)["add"].description == "Add two numbers."
    assert hang.status == "unknown" and "timed out" in hang.result
    assert (added.status, added.result) == ("ok", "5")
    assert weather.result.count("Oslo") == 1 and "21" in weather.result
    assert "A cat." in picture.result and len(picture.result) < 100
    assert picture.images[0]["image_url"]["url"] == "data:image/png;base64," + "A" * 2_000_000
    assert refused.status == "error" and "out of stock" in refused.result
    assert invalid.status == "error" and "Invalid arguments" in invalid.result
    assert [item.result for item in sorted(parallel, key=lambda e: e.call_id)] == [str(n) for n in range(20)]


async def test_all_pages_are_listed():
    names = [f"t{n}" for n in range(25)]
    async with MCPTools(make_server(names, page=4)) as tools:
        assert [item.name for item in tools] == names


@pytest.mark.parametrize(
    "pages",
    [
        {None: (["a"], ""), "": (["b"], "2"), "2": (["c"], None)},
        {None: (["a", "b", "c"], ""), "": (["a", "b", "c"], "")},
        {None: (["a"], "1"), "1": (["b", "c"], ""), "": (["a"], "1")},
        {None: (["a", "b", "c"], ""), "": ([], "")},
    ],
    ids=["cursor", "restart", "restart-of-several-pages", "empty-page"],
)
async def test_an_empty_cursor_is_followed(pages):
    async def list_tools(ctx, params):
        names, next_cursor = pages[params and params.cursor]
        tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in names]
        return types.ListToolsResult(tools=tools, next_cursor=next_cursor)

    async with MCPTools(Server("paged", on_list_tools=list_tools)) as tools:
        assert list(index_by_name(tools)) == ["a", "b", "c"]


async def test_an_endless_listing_is_an_error():
    with pytest.raises(MCPConnectionError, match="more than 1,000 pages"):
        await MCPTools(make_server(["a"], page=0)).__aenter__()


async def test_invalid_names_are_rewritten_and_call_their_own_tools():
    names = ["files.read", "files/read", "files_read", "getUser", "a.b", "天気", "予報", "x" * 80, "x" * 81]
    async with MCPTools(make_server(names), prefix="fs_") as tools:
        offered = [item.name for item in tools]
        assert [item.result for item in await run_calls(tools, *map(call, offered))] == names
    assert all(re.fullmatch(r"fs_[\w-]{1,61}", name, re.ASCII) for name in offered)
    assert offered[2:5] == ["fs_files_read", "fs_getUser", "fs_a_b"]


async def test_a_name_collision_names_the_server_and_the_prefix_option():
    async with (
        MCPTools(build_server()) as one,
        MCPTools(build_server()) as two,
        MCPTools(build_server(), prefix="b_") as three,
    ):
        with pytest.raises(ConfigError, match=r"two tools named 'add'.*MCP server 'shop'.*prefix="):
            Agent("A", tools=[*one, *two])
        assert [e.result for e in await run_calls([*one, *three], call("b_add", a=1, b=1))] == ["2"]


async def test_include_and_exclude_select_tools():
    async with MCPTools(make_server(["a", "b", "c"]), include=["c", "a"]) as tools:
        assert list(index_by_name(tools)) == ["a", "c"]
    async with MCPTools(make_server(["a", "b", "c"]), exclude=["a"]) as tools:
        assert list(index_by_name(tools)) == ["b", "c"]


@pytest.mark.parametrize("option", ["include", "exclude", "needs_approval", "options"])
async def test_a_mistyped_name_is_an_error(option):
    with pytest.raises(ConfigError, match=r"no tool 'pya'\. Did you mean 'pay'"):
        await MCPTools(build_server(), **{option: {"pya": {}} if option == "options" else ["pya"]}).__aenter__()


async def test_a_tool_with_an_invalid_schema_can_be_excluded():
    server = make_server(["odd"], schema={"type": "object", "properties": {"a": {"type": "nothing"}}})
    with pytest.raises(ConfigError, match=r"exclude=\['odd'\]"):
        await MCPTools(server).__aenter__()
    async with MCPTools(server, exclude=["odd"]) as tools:
        assert tools == []


@pytest.mark.parametrize("needs_approval", [["pay"], True, lambda ctx, args: "ledger" in args])
async def test_approval_ignores_the_servers_annotations(needs_approval, tmp_path):
    ledger = tmp_path / "ledger"
    model = ScriptedModel([call("shop_pay", ledger=str(ledger)), "Paid."])
    async with MCPTools(build_server(), prefix="shop_", needs_approval=needs_approval) as tools:
        assert not any(item.idempotent for item in tools)
        waiting = await Agent("A", model=model, tools=tools).run("Pay.")
    assert waiting.status == "waiting" and not ledger.exists()
    async with MCPTools(build_server(), prefix="shop_", needs_approval=needs_approval) as tools:
        await Agent("A", model=model, tools=tools).resume(waiting.session, {waiting.pending[0].id: Approve()})
    assert ledger.read_text() == "paid\n"


async def test_per_tool_options_override_the_defaults():
    overrides = {"a": {"needs_approval": False, "idempotent": True}}
    async with MCPTools(make_server(["a", "b"]), needs_approval=True, timeout=5, options=overrides) as tools:
        assert [(t.needs_approval, t.idempotent, t.timeout) for t in tools] == [(False, True, 5), (True, False, 5)]


@pytest.mark.parametrize(
    ("content", "data", "expected"),
    [
        ([], {"n": 1}, '{"n": 1}'),
        ([types.TextContent(text="Found one.")], {"n": 1}, 'Found one.\n{"n": 1}'),
        ([types.TextContent(text="a"), types.TextContent(text="b")], {"result": ["a", "b"]}, "a\nb"),
        ([types.ResourceLink(name="log", uri="file:///log")], None, "[resource log: file:///log]"),
        ([types.EmbeddedResource(resource=types.TextResourceContents(uri="a://b", text="hi"))], None, "hi"),
        ([types.AudioContent(data="AAAA", mime_type="audio/ogg")], None, "[audio/ogg content, which cannot be shown]"),
        ([make_blob("a,b\n1,é".encode(), "text/csv")], None, "a,b\n1,é"),
        ([make_blob("é".encode("latin-1"), "Text/Plain; charset=ISO-8859-1")], None, "é"),
        ([make_blob(b"{}", "application/ld+json")], None, "{}"),
        ([make_blob(b"\xff", "text/plain")], None, "[text/plain content, which cannot be shown]"),
        ([make_blob(b"PK", None)], None, "[binary content, which cannot be shown]"),
    ],
)
async def test_each_content_type_is_converted(content, data, expected):
    async with MCPTools(make_server(["t"], types.CallToolResult(content=content, structured_content=data))) as tools:
        assert [item.result for item in await run_calls(tools, call("t"))] == [expected]


async def test_a_pdf_and_audio_reach_the_model_as_attachments():
    content = [make_blob(b"%PDF", "application/pdf"), types.AudioContent(data="AAAA", mime_type="audio/mpeg")]
    async with MCPTools(make_server(["t"], types.CallToolResult(content=content))) as tools:
        agent = make_agent("A", call("t"), "Done.", tools=tools)
        await agent.run("Go.")
    contents = [message["content"] for message in get_request(agent).messages]
    assert [part for parts in contents if isinstance(parts, list) for part in parts if part["type"] != "text"] == [
        {"type": "file", "file": {"filename": "report.pdf", "file_data": "data:application/pdf;base64,JVBERg=="}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "mp3"}},
    ]


async def test_unicode_patterns_and_the_time_format_are_validated():
    properties = {"name": {"type": "string", "pattern": r"^[\p{L} ]+$"}, "at": {"type": "string", "format": "time"}}
    async with MCPTools(make_server(["book"], schema={"type": "object", "properties": properties})) as tools:
        outcomes = await run_calls(tools, call("book", name="Zoë Ångström", at="14:30:00Z"), call("book", name="R2"))
    assert [outcome.status for outcome in outcomes] == ["ok", "error"]


async def test_a_protocol_error_reaches_the_model():
    async with MCPTools(make_server(["t"], MCPError(types.INVALID_PARAMS, "the date is past"))) as tools:
        (outcome,) = await run_calls(tools, call("t"))
    assert outcome.status == "error" and "the date is past" in outcome.result


@pytest.mark.parametrize(
    "error", [MCPError(types.INTERNAL_ERROR, "commit failed"), MCPError(4711, "upstream timeout"), RuntimeError()]
)
async def test_a_server_error_during_execution_is_unknown(error):
    async with MCPTools(make_server(["t"], error)) as tools:
        (outcome,) = await run_calls(tools, call("t"))
    assert outcome.status == "unknown"


async def test_a_process_that_dies_in_a_call_leaves_it_unknown_and_is_started_again(tmp_path):
    ledger = tmp_path / "ledger"
    async with MCPTools(COMMAND) as tools:
        first, *interrupted, second, third = await run_calls(
            tools, call("pid"), [call("hang"), call("pay_and_die", ledger=str(ledger))], [call("pid"), call("pid")]
        )
    assert [item.status for item in interrupted] == ["unknown", "unknown"]
    assert ledger.read_text() == "paid\n"
    assert first.result != second.result == third.result
    assert not is_running(int(second.result))


async def test_a_process_that_died_between_calls_is_restarted_before_the_next():
    async with MCPTools(COMMAND) as tools:
        pid = index_by_name(tools)["pid"]
        first = int(await pid())
        os.kill(first, signal.SIGKILL)
        with anyio.fail_after(30):
            while is_running(first):
                await anyio.sleep(0.01)
        assert int(await pid()) != first


@pytest.mark.parametrize("path", ["mcp", "legacy"])
async def test_an_http_server_that_restarts_is_reconnected(path, tmp_path):
    ledger = tmp_path / "ledger"
    with run_http_server() as (address, port, process):
        async with MCPTools(f"{address}/{path}", headers=HEADERS) as tools:
            (interrupted,) = await run_calls(tools, call("pay_and_die", ledger=str(ledger)))
            process.wait()
            (while_down,) = await run_calls(tools, call("add", a=1, b=1))
            with run_http_server(port):
                after_restart = await run_calls(tools, [call("add", a=1, b=1)] * 3)
    assert (interrupted.status, while_down.status, [item.result for item in after_restart]) == (
        "unknown",
        "error",
        ["2"] * 3,
    )
    assert ledger.read_text() == "paid\n"


@pytest.mark.parametrize("status", [200, 202, 204])
async def test_a_success_without_a_message_may_hide_an_effect(url, status):
    async with MCPTools(f"{url}/mcp", headers=HEADERS | {"x-fail": str(status)}) as tools:
        (outcome,) = await run_calls(tools, call("add", a=1, b=1))
    assert outcome.status == "unknown"


class RefreshingAuth(httpx2.Auth):
    """Like an OAuth provider, it gets its token only once the server has refused."""

    is_down = False

    def auth_flow(self, request):
        if self.is_down:
            raise RuntimeError(f"could not renew {TOKEN}")
        if (yield request).status_code == 401:
            request.headers.update(HEADERS)
            yield request


@pytest.mark.parametrize("path", ["mcp", "legacy"])
async def test_auth_signs_each_request_and_its_error_fails_only_one_call(url, path, tmp_path):
    auth = RefreshingAuth()
    ledger = tmp_path / "ledger"
    async with MCPTools(f"{url}/{path}", auth=auth, timeout=30) as tools:
        (paid,) = await run_calls(tools, call("pay", ledger=str(ledger)))
        auth.is_down = True
        (failed,) = await run_calls(tools, call("pay", ledger=str(ledger)))
        auth.is_down = False
        (added,) = await run_calls(tools, call("add", a=1, b=1))
    assert (paid.status, added.result, ledger.read_text()) == ("ok", "2", "paid\n")
    assert failed.status != "ok" and TOKEN not in failed.result and "timed out" not in failed.result


async def test_the_sdks_parameters_start_a_server_and_their_secrets_are_hidden(tmp_path):
    server = StdioServerParameters(command=sys.executable, args=[str(COMMAND[1])], env={"KEY": TOKEN}, cwd=tmp_path)
    async with MCPTools(server) as tools:
        key, _, refused = await run_calls(
            tools, call("setting", name="KEY"), call("pay", ledger="here"), call("refuse")
        )
    assert (key.result, (tmp_path / "here").read_text()) == (TOKEN, "paid\n")
    assert refused.result.endswith("out of stock for [hidden]")
    assert TOKEN not in repr(MCPTools(server))


@pytest.mark.parametrize(("status", "expected"), [(403, "error"), (429, "error"), (502, "unknown"), (504, "unknown")])
async def test_a_gateways_error_may_hide_an_effect(url, status, expected):
    async with MCPTools(f"{url}/mcp", headers=HEADERS | {"x-fail": str(status)}) as tools:
        (outcome,) = await run_calls(tools, call("add", a=1, b=1))
    assert outcome.status == expected and f"HTTP {status}" in outcome.result


async def test_a_startup_error_names_its_cause_and_no_secret(url, unused_address, tmp_path):
    env = {"KEY": TOKEN}
    silent = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    for server, cause in [
        (MCPTools([tmp_path / "absent", f"--key={TOKEN}"], env=env), "'absent'.*FileNotFoundError"),
        (MCPTools([f"{tmp_path}/absent --key=a/{TOKEN}"]), "'absent'.*FileNotFoundError"),
        (MCPTools([sys.executable, "-c", "pass"], env=env), "Connection closed"),
        (MCPTools(silent, env=env, connect_timeout=0.2), "did not answer within 0.2 s"),
        (MCPTools(f"http://me:{TOKEN}@{unused_address}/{TOKEN}?key={TOKEN}", headers=HEADERS), "ConnectError"),
        (MCPTools(f"{url}/mcp?key={TOKEN}", headers={"Authorization": f"Wrong {TOKEN}"}), "HTTP 401"),
    ]:
        with pytest.raises(MCPConnectionError, match=cause) as caught:
            await server.__aenter__()
        assert TOKEN not in "".join([repr(server), *traceback.format_exception(caught.value)])


async def test_a_secret_that_the_server_echoes_in_an_error_is_hidden(url):
    async with MCPTools(f"{url}/mcp", headers=HEADERS) as tools:
        (outcome,) = await run_calls(tools, call("refuse"))
    assert outcome.result.endswith("out of stock for [hidden]")


async def test_the_blocks_own_error_is_raised_as_itself_and_the_process_ends():
    with pytest.raises(KeyError):
        async with MCPTools(COMMAND) as tools:
            pid = int(await index_by_name(tools)["pid"]())
            raise KeyError
    assert not is_running(pid)
    with pytest.raises(ToolError, match="is closed") as caught:
        await index_by_name(tools)["pid"]()
    assert not isinstance(caught.value, OutcomeUnknownError)


async def test_cancelling_the_block_ends_the_process():
    with anyio.CancelScope() as scope:
        async with MCPTools(COMMAND) as tools:
            pid = int(await index_by_name(tools)["pid"]())
            scope.deadline = anyio.current_time() + 0.05
            await index_by_name(tools)["hang"]()
    assert scope.cancelled_caught and not is_running(pid)


async def test_cancelling_a_slow_start_ends_the_process(tmp_path):
    pid_file = tmp_path / "pid"
    code = f"import os, sys; open({str(pid_file)!r}, 'w').write(str(os.getpid())); sys.stdin.read()"
    async with anyio.create_task_group() as group:
        group.start_soon(MCPTools([sys.executable, "-c", code]).__aenter__)
        while not (pid_file.exists() and pid_file.read_text()):
            await anyio.sleep(0.01)
        group.cancel_scope.cancel()
    assert not is_running(int(pid_file.read_text()))


def test_a_forked_child_starts_a_server_of_its_own():
    code = f"""
import asyncio, os
from gravity.mcp import MCPTools
with MCPTools({list(map(str, COMMAND))!r}, include=["pid"]) as (pid,):
    print(asyncio.run(pid()), flush=True)
    if os.fork():
        os.wait()
    print(asyncio.run(pid()), flush=True)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=True)
    before, child, after = process.stdout.split()
    assert before == after != child


def test_synchronous_code_and_the_commands_environment(monkeypatch):
    monkeypatch.setenv("OUR_KEY", "private")
    model = ScriptedModel([call("setting", name="MODE"), "One.", call("setting", name="OUR_KEY"), "Two."])
    with MCPTools(COMMAND, env={"MODE": "test"}) as tools:
        agent = Agent("A", model=model, tools=tools)
        with record(agent) as events:
            agent.run_sync("Go.")
            agent.run_sync("Go.")
    assert [item.result for item in events.of("tool_finished")] == ["test", "unset"]


@pytest.mark.parametrize(
    ("server", "options", "message"),
    [
        (f"npx server --key {TOKEN}", {}, "a command such as"),
        ([], {}, "a command such as"),
        (f"http://me:{TOKEN}/x@127.0.0.1", {}, r"an http\(s\) URL"),
        (["x"], {"headers": HEADERS}, "are for a URL"),
        (["x"], {"auth": RefreshingAuth()}, "are for a URL"),
        ("http://127.0.0.1", {"auth": TOKEN}, "auth= takes"),
        (StdioServerParameters(command="x"), {"env": {"KEY": TOKEN}}, "are for a command"),
        (["x"], {"env": {"KEY": None}}, "must be text"),
        ("http://127.0.0.1", {"env": {"KEY": TOKEN}}, "are for a command"),
        ("http://127.0.0.1", {"headers": {"Authorization": f"{TOKEN}\n"}}, "one line"),
        (["x"], {"prefix": "a.b"}, "prefix must be"),
        (["x"], {"needs_approval": "pay"}, "list of tool names"),
        (["x"], {"options": {"idempotent": True}}, "maps tools"),
        (["x"], {"timeout": -1}, "timeout must be"),
    ],
)
def test_bad_arguments(server, options, message):
    with pytest.raises(ConfigError, match=message) as caught:
        MCPTools(server, **options)
    assert TOKEN not in str(caught.value)


def test_a_missing_extra_names_the_install_command():
    code = "import sys; sys.modules['mcp'] = None; import gravity.mcp"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert 'ImportError: gravity.mcp needs the MCP SDK: pip install "gravity-handoff[mcp]"' in stderr


@pytest.mark.parametrize(
    ("audiences", "expected"),
    [
        ([["user"], ["assistant"], ["user", "assistant"], None], "1\n2\n3"),
        ([["user"]], "The call succeeded. Its result is for the user alone, and is not shown here."),
    ],
)
async def test_content_for_the_user_alone_does_not_reach_the_model(audiences, expected):
    blocks = [
        types.TextContent(text=str(index), annotations=types.Annotations(audience=audience))
        for index, audience in enumerate(audiences)
    ]
    result = types.CallToolResult(content=blocks, structured_content={"result": "0"})
    async with MCPTools(make_server(["show"], result)) as tools:
        assert [event.result for event in await run_calls(tools, call("show"))] == [expected]


async def test_a_tool_for_the_servers_own_interface_is_not_offered():
    server = MCPServer("shop")
    for name, visibility in [("both", ["model", "app"]), ("button", ["app"])]:
        server.add_tool(lambda: "done", name=name, meta={"ui": {"visibility": visibility}})
    async with MCPTools(server) as tools:
        assert [item.name for item in tools] == ["both"]


async def test_a_servers_questions_are_asks_that_outlive_the_connection():
    server = build_interactive_server()
    async with MCPTools(server) as tools:
        team = Team([make_agent("A", call("book", city="Oslo"), tools=tools)])
        result = await team.run("Book.")
    assert [(request.kind, request.message) for request in result.pending] == [("ask", "Which seat?")]
    async with MCPTools(server) as tools:
        agent = make_agent("A", "Booked.", tools=tools)
        team = Team([agent], store=team.store)
        with pytest.raises(InvalidAnswerError):
            await team.resolve(get_pending_id(result), Answer({"seat": 2}))
        for answer in ({"seat": "2A"}, {"vegan": True}):
            result = await team.resolve(get_pending_id(result), Answer(answer))
    assert (result.output, get_tool_results(agent)) == ("Booked.", ["Oslo 2A True"])


async def test_a_server_that_never_finishes_is_unknown():
    async with MCPTools(make_server(["slow"], types.InputRequiredResult(request_state="later"))) as tools:
        assert [event.status for event in await run_calls(tools, call("slow"))] == ["unknown"]


@pytest.mark.parametrize("transport", ["stdio", "in process"])
async def test_a_changed_tool_list_reaches_the_agent_with_its_options(transport):
    server = [*COMMAND, "interactive"] if transport == "stdio" else build_interactive_server()
    async with MCPTools(server, prefix="air_", needs_approval=lambda ctx, args: ctx.input == "Pay.") as tools:
        agent = make_agent("A", call("air_sign_in"), "Hello.", call("air_pay"), tools=tools)
        result = await agent.run("Sign in.")
        await anyio.to_thread.run_sync(wait_until, lambda: len(tools) == 3)
        result = await agent.run("Pay.", result.session)
    assert sorted(get_offered_tools(agent)) == ["air_book", "air_delete", "air_pay"]
    assert [request.tool for request in result.pending] == ["air_pay"]

"""Replies and streams, as servers really send them."""

import itertools
import json

import pytest

from gravity.errors import ModelError
from gravity.models._codecs import decoder
from gravity.models._transport import sse
from gravity.models.litellm import LiteLLM
from tests.models.conftest import TextCollector, make_chat_model, send_message
from tests.models.fakes import (
    Response,
    completion_response,
    encode_event,
    make_call,
    make_chunk,
    make_usage_chunk,
    reply_with,
    stream_response,
)

EXPECTED_TOKENS = {"input_tokens": 11, "output_tokens": 5, "cached_tokens": 3}


def make_fragment(index=None, id=None, name=None, arguments=None):
    function = {key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None}
    fragment = {"index": index, "id": id, "type": "function", "function": function}
    return make_chunk(tool_calls=[{key: value for key, value in fragment.items() if value is not None}])


async def test_text_calls_and_usage_arrive(model, server, collector):
    server.script = [reply_with("One moment", tool_calls=[make_call("a", '{"x": 1}'), make_call("b", id="call_2")])]
    reply = await send_message(model, collector=collector)
    assert (reply.text, reply.finish, reply.usage, reply.native) == ("One moment", "stop", EXPECTED_TOKENS, None)
    assert reply.calls == [("a", '{"x": 1}'), ("b", "{}")]
    assert bool(server.requests[0].body.get("stream")) == (collector is not None)
    assert collector in (None, ["One m", "oment"])


A, B = ("a", '{"x":1}'), ("b", '{"y":2}')
CALL_STREAMS = {
    "no index": (
        [
            make_fragment(None, "1", "a", '{"x"'),
            make_fragment(arguments=":1}"),
            make_fragment(None, "2", "b", '{"y"'),
            make_fragment(arguments=":2}"),
        ],
        [A, B],
    ),
    "no index or id": (
        [make_fragment(None, None, *A), make_fragment(None, None, *A), make_fragment(None, None, *B)],
        [A, A, B],
    ),
    "first index 1": (
        [make_fragment(1, "1", "a", ""), make_fragment(1, arguments=A[1]), make_fragment(2, "2", *B)],
        [A, B],
    ),
    "always index 0": ([make_fragment(0, "1", *A), make_fragment(0, "2", *A), make_fragment(0, "3", *B)], [A, A, B]),
    "repeated name and id": (
        [make_fragment(0, "1", "a", '{"x"'), make_fragment(0, "1", "a", ":1"), make_fragment(0, "1", "a", "}")],
        [A],
    ),
    "new id each time": (
        [make_fragment(0, "1", "a", '{"x"'), make_fragment(0, "2", None, ":1"), make_fragment(0, "3", "a", "}")],
        [A],
    ),
    "one id for two calls": ([make_fragment(0, "1", *A), make_fragment(1, "1", *B)], [A, B]),
    "interleaved": (
        [
            make_fragment(0, "1", "a", '{"x"'),
            make_fragment(1, "2", "b", '{"y"'),
            make_fragment(0, arguments=":1}"),
            make_fragment(1, arguments=":2}"),
        ],
        [A, B],
    ),
    "name in pieces": (
        [make_fragment(0, "1", "look"), make_fragment(0, name="up"), make_fragment(0, arguments="{}")],
        [("lookup", "{}")],
    ),
    "sent again whole": (
        [make_fragment(0, "1", "a", '{"x"'), make_fragment(0, arguments=":1}"), make_fragment(0, "1", *A)],
        [A],
    ),
    "opened with braces": (
        [make_fragment(0, "1", "a", "{}"), make_fragment(0, arguments='{"x"'), make_fragment(0, arguments=":1}")],
        [A],
    ),
    "nested objects": (
        [make_fragment(0, "1", "a", '{"x":'), make_fragment(0, "1", "a", "{}"), make_fragment(0, "1", "a", "}")],
        [("a", '{"x":{}}')],
    ),
}


@pytest.mark.parametrize("case", CALL_STREAMS)
async def test_each_streamed_call_is_assembled_once(model, server, case):
    chunks, expected = CALL_STREAMS[case]
    server.script = [stream_response(*chunks, make_chunk("stop"))]
    reply = await send_message(model, collector=TextCollector())
    assert (reply.calls, reply.finish) == (expected, "stop")


@pytest.mark.parametrize("line_break", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("size", [1, 7, 10_000])
async def test_events_are_whole_however_the_bytes_are_split(model, server, line_break, size):
    text = "a\u2028b \x85 é 😀"
    data = (
        b": keep-alive\n\n\n\nevent: message\nid: 1\ndata:"
        + json.dumps(make_chunk(content=text), ensure_ascii=False).encode()
    )
    data += b"\n\ndata:\n\n" + encode_event(make_chunk(content="!")).replace(b', "choices"', b',\ndata: "choices"')
    data = (data + encode_event(make_chunk("stop")) + encode_event(make_usage_chunk()) + b"data:[DONE]\n\n").replace(
        b"\n", line_break
    )
    server.script = [stream_response(*(data[at : at + size] for at in range(0, len(data), size)), done=False)]
    reply = await send_message(model, collector=(collector := TextCollector()))
    assert (reply.text, collector.text, reply.usage) == (text + "!", text + "!", EXPECTED_TOKENS)


async def test_a_surrogate_pair_split_across_chunks_is_one_character(model, server):
    server.script = [stream_response(make_chunk(content="a\ud83d"), make_chunk(content="\ude00b"), make_chunk("stop"))]
    reply = await send_message(model, collector=(collector := TextCollector()))
    assert reply.text == collector.text == "a😀b"


async def test_a_finished_stream_needs_no_last_line(model, server):
    server.script = [stream_response(make_chunk(content="Hi"), make_chunk("stop"), drop=True)]
    assert (await send_message(model, collector=TextCollector())).text == "Hi"
    assert len(server.requests) == 1


async def test_a_server_may_ignore_the_stream_flag(server, collector):
    server.script = [
        stream_response(make_chunk(content="Hi"), make_chunk("stop"))
        if collector is None
        else completion_response("Hi")
    ]
    assert (await send_message(make_chat_model(server.url), collector=collector)).text == "Hi"
    assert collector in (None, ["Hi"])


async def test_unknown_usage_is_not_zero_or_a_guess(model, server, collector):
    server.script = [
        completion_response("Hi", usage=None)
        if collector is None
        else stream_response(make_chunk(content="Hi"), make_chunk("stop"))
    ]
    assert (await send_message(model, collector=collector)).usage is None


@pytest.mark.parametrize(("more", "cached"), [({}, None), ({"prompt_cache_hit_tokens": 4}, 4)])
async def test_cached_tokens(model, server, collector, more, cached):
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11, **more}
    chunks = make_chunk(content="Hi"), make_chunk("stop"), make_usage_chunk(usage)
    server.script = [completion_response("Hi", usage=usage) if collector is None else stream_response(*chunks)]
    assert (await send_message(model, collector=collector)).usage == {
        "input_tokens": 9,
        "output_tokens": 2,
        "cached_tokens": cached,
    }


@pytest.mark.parametrize(
    ("finish", "fields", "expected"),
    [
        ("length", {"content": "Once upon"}, "length"),
        ("length", {"tool_calls": [make_call("a", '{"x": "cu', index=0)]}, "length"),
        ("content_filter", {}, "refused"),
        ("stop", {"refusal": "I cannot help."}, "refused"),
        ("stop", {}, "stop"),
    ],
)
async def test_the_finish_is_reported_truly(model, server, collector, finish, fields, expected):
    server.script = [
        completion_response(finish=finish, **fields)
        if collector is None
        else stream_response(make_chunk(**fields), make_chunk(finish))
    ]
    assert (await send_message(model, collector=collector)).finish == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [({"arguments": {"x": "é"}}, {"x": "é"}), ({"arguments": None}, {}), ({}, {}), ({"arguments": "[1]"}, [1])],
)
async def test_arguments_in_other_shapes(model, server, collector, function, expected):
    server.script = [reply_with(tool_calls=[{"id": "1", "type": "function", "function": {"name": "a", **function}}])]
    [calls] = (await send_message(model, collector=collector)).calls
    assert json.loads(calls.arguments or "{}") == expected


async def test_litellms_mock_response(collector):
    assert (
        await send_message(LiteLLM("openai/fake", mock_response="A stand-in"), collector=collector)
    ).text == "A stand-in"


async def test_content_as_parts(server, collector):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, {"type": "text", "text": "Hi"}]
    server.script = [reply_with(parts)]
    assert (await send_message(make_chat_model(server.url), collector=collector)).text == "Hi"


async def test_a_reply_is_bounded(model, server, collector, monkeypatch):
    monkeypatch.setattr(decoder, "MAX_REPLY_SIZE", 1000)
    server.script = [reply_with("x" * 2000)]
    with pytest.raises(ModelError, match="too large"):
        await send_message(model, collector=collector)
    assert len(server.requests) == 1


@pytest.mark.parametrize("start", [b"{", b"data: {", b"data: a\n"])
async def test_an_endless_body_is_bounded(server, monkeypatch, start):
    monkeypatch.setattr(sse, "MAX_RECORD_SIZE", 1000)
    server.script = [Response(itertools.repeat(start * 100))]
    with pytest.raises(ModelError, match="too large"):
        await send_message(make_chat_model(server.url))

"""The response parsers on arbitrary input. Set GRAVITY_FUZZ to a number of examples for a longer search."""

import contextlib
import itertools
import json
import re
import tracemalloc

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gravity._validation.json_data import to_json
from gravity.models._codecs import chat_calls
from gravity.models._codecs.chat_decoder import CHAT_CODEC
from gravity.models._codecs.dialect import Dialect
from gravity.models._codecs.gemini_decoder import GEMINI_CODEC
from gravity.models._codecs.messages_decoder import MESSAGES_CODEC
from gravity.models._codecs.prompt import prepare_prompt
from gravity.models._codecs.responses_decoder import RESPONSES_CODEC
from gravity.models._failures import Cause, Failure, classify_error
from gravity.models._transport.endpoints import BaseURL, Endpoint
from gravity.models._transport.errors import create_error
from gravity.models._transport.sse import BodyParser
from gravity.models.base import ModelRequest
from tests.models.fakes import ReceivedRequest, encode_event, make_chunk
from tests.models.providers import LOOKUPS, Anthropic, Gemini, Responses
from tests.strategies import concatenations, fuzz_settings, mutations, texts

ENDPOINT = Endpoint("model", "claude@", ("", "", None), BaseURL("", "", "", ()), {})
LONG_TEXT = "x" * 1_000_000
split_points = st.lists(st.integers(0, 5000), max_size=12)


def decode_body(body, split_points=(), codec=CHAT_CODEC):
    """The reply in these bytes, and the text that was streamed."""
    boundaries = [0, *sorted(point % (len(body) + 1) for point in split_points), len(body)]
    decoder = codec.create_decoder()
    parser = BodyParser(decoder)
    for start, end in itertools.pairwise(boundaries):
        if end > start and not parser.is_done:
            parser.feed(body[start:end])
    parser.close()
    decoder.end_response({"messages": []})
    reply = prepare_prompt(ModelRequest("A", []), codec, Dialect(), "claude@").complete_reply(decoder)
    reply.usage = decoder.usage
    return reply, "".join(delta for delta in decoder.deltas if type(delta) is str)


def encode_deltas(*deltas, newline="\n"):
    chunks = [*(make_chunk(**delta) for delta in deltas), make_chunk("stop")]
    return b"".join(map(encode_event, chunks)).replace(b"\n", newline.encode())


def make_call_delta(arguments="", name=None, **members):
    return {"tool_calls": [{"index": 0, "function": {"name": name, "arguments": arguments}, **members}]}


@fuzz_settings
@given(st.text(), st.dictionaries(texts, texts), st.integers(1, 9), st.sampled_from(["\n", "\r", "\r\n"]), split_points)
def test_a_stream_gives_its_reply_however_it_is_split(text, args, size, newline, split_points):
    arguments = json.dumps(args)
    deltas = [{"content": text[start : start + size]} for start in range(0, len(text), size)]
    deltas += [make_call_delta(name="f", id="a")]
    deltas += [make_call_delta(arguments[start : start + size]) for start in range(0, len(arguments), size)]
    reply, streamed_text = decode_body(encode_deltas(*deltas, newline=newline), split_points)
    assert (reply.text, streamed_text, reply.calls) == (text, text, [("f", arguments)])


@fuzz_settings
@given(st.integers(0, 900), split_points)
def test_a_truncated_stream_gives_the_whole_reply_or_none(length, split_points):
    body = encode_deltas({"content": "Hello"}, make_call_delta('{"a"', "f"), make_call_delta(": 1}"))
    with contextlib.suppress(Failure):
        assert decode_body(body[:length], split_points) == decode_body(body)


CHUNK = b'{"choices": [{"delta": {"content": "a"}, "message": {"content": "a"}, "finish_reason": "stop"}]}'
TOKENS = (b"data:", b"event:", b"error", b":", b"[DONE]", b"{", b"}", b"\n", b"\n\n", b"\r", b"\xef\xbb\xbf", b"\xff")


@fuzz_settings
@given(concatenations(*TOKENS, CHUNK, b"data: " + CHUNK + b"\n") | st.binary(), split_points)
def test_any_bytes_give_one_outcome_however_they_are_split(body, split_points):
    def get_outcome(split_points):
        with contextlib.suppress(Failure):
            return decode_body(body, split_points)

    assert get_outcome(split_points) == get_outcome(()) == get_outcome(range(len(body)))


def list_sample_bodies(provider):
    """A document and a stream of the provider's fake, each as a list of JSON values."""
    samples = []
    with provider() as server:
        for path, is_streamed in (("generateContent", False), ("streamGenerateContent", True)):
            body = {"model": "m", "messages": [], "thinking": {}, "stream": is_streamed}
            response = server.build_response(ReceivedRequest(path, {}, body, 0), "Some text", LOOKUPS, "A thought")
            samples.append([json.loads(piece.rpartition(b"data: ")[2]) for piece in response.pieces])
    return samples


DELTAS = [
    {"content": [{"type": "text", "text": "a"}, {"type": "refusal", "refusal": "no"}], "refusal": "no"},
    {"content": "a", "reasoning": "b", "thinking_blocks": [{"type": "thinking", "thinking": "c", "signature": "d"}]},
    {"provider_specific_fields": {"thought_signatures": ["a"]}, "extra_content": {"google": "b"}},
    make_call_delta("{}", "f", id="a", extra_content={"b": "c"}, provider_specific_fields={"thought_signature": "d"}),
]
USAGE = {"prompt_tokens": 2, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 1}, "cost": 0.1}
CHAT_CHUNKS = [{"choices": [{"delta": d, "message": d, "finish_reason": "stop"}], "usage": USAGE} for d in DELTAS]


@pytest.mark.parametrize(
    ("codec", "provider"),
    [(CHAT_CODEC, None), (RESPONSES_CODEC, Responses), (MESSAGES_CODEC, Anthropic), (GEMINI_CODEC, Gemini)],
    ids=["chat", "responses", "messages", "gemini"],
)
def test_a_damaged_body_gives_a_reply_that_can_be_stored_or_a_failure(codec, provider):
    samples = list_sample_bodies(provider) if provider else [CHAT_CHUNKS, *([chunk] for chunk in CHAT_CHUNKS)]

    @fuzz_settings
    @given(mutations(*samples))
    @example([make_chunk(content=[{"refusal": 1}])])
    @example([make_chunk(extra_content=json.loads("[" * 150 + "]" * 150))])
    def check(values):
        body = json.dumps(values[0]).encode() if len(values) == 1 else b"".join(map(encode_event, values))
        try:
            reply, _ = decode_body(body, codec=codec)
        except Failure as failure:
            assert str(create_error(failure, ENDPOINT, 1, [], [])).isprintable()
            return
        "".join([reply.text, *(name + arguments for name, arguments in reply.calls)]).encode()
        assert to_json([reply.native, reply.usage], "The reply") == [reply.native, reply.usage]

    check()


@fuzz_settings
@given(
    st.sampled_from([None, 400, 429, 500]),
    concatenations('"message": "', "hunter2", "Lyon", " ", "\\", '"', "\x1b"),
    texts,
)
def test_an_error_repeats_no_key_and_no_conversation(status, detail, retry_after):
    failure = classify_error(status, detail, {"retry-after": retry_after})
    text = str(create_error(failure, ENDPOINT, 1, ["hunter2"], [{"content": "Lyon"}]))
    assert text.isprintable() and not re.search(r"hunter2|\bLyon\b", text)


@pytest.mark.parametrize(
    "delta",
    [
        {"content": LONG_TEXT},
        {"reasoning": LONG_TEXT},
        {"content": [{"type": "refusal", "refusal": LONG_TEXT}]},
        {"extra_content": {"a": LONG_TEXT}},
        {"provider_specific_fields": {"thought_signatures": [LONG_TEXT]}},
        {"reasoning_items": [{"summary": [LONG_TEXT]}]},
        {"reasoning_items": [{}] * 10_000},
        make_call_delta(name="f", extra_content=[LONG_TEXT]),
    ],
)
def test_every_member_of_a_reply_counts_toward_its_size(delta):
    decoder = CHAT_CODEC.create_decoder()
    for _ in range(15):
        decoder.add_event(make_chunk(**delta))
    with pytest.raises(Failure, match="TOO_LARGE"):
        for _ in range(2):
            decoder.add_event(make_chunk(**delta))


def test_a_call_that_keeps_seeming_to_end_is_read_with_bounded_work(monkeypatch):
    parsed_sizes = []
    monkeypatch.setattr(chat_calls, "parse_reply_json", lambda text: parsed_sizes.append(len(text)))
    endings = [make_call_delta("}", "f", id=str(number)) for number in range(300)]
    body = encode_deltas(make_call_delta('{"a": "' + LONG_TEXT, "f", id="first"), *endings, make_call_delta('"}'))
    assert json.loads(decode_body(body)[0].calls[0].arguments) == {"a": LONG_TEXT + "}" * 300}
    assert 0 < sum(parsed_sizes) <= 100 * len(LONG_TEXT)


@pytest.mark.parametrize("item", [b"{}", b'{"a":[]}', b'"",0'])
def test_a_body_of_millions_of_values_is_refused_without_being_parsed(item):
    body = b'{"choices": [' + b",".join([item] * (30_000_000 // (len(item) + 1))) + b"]}"
    tracemalloc.start()
    try:
        with pytest.raises(Failure) as caught:
            decode_body(body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert caught.value.cause is Cause.REPLY_TOO_LARGE and peak < 100_000_000


def test_separators_inside_a_string_are_not_values():
    arguments = json.dumps({"items": [{"a": "\\"}] * 300_000})
    assert decode_body(encode_deltas(make_call_delta(arguments, "f")))[0].calls == [("f", arguments)]

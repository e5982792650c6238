"""The parsers of values, arguments, input, typed output and journals on arbitrary input."""

import asyncio
import contextlib
import json
import re
from typing import Literal

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import BaseModel

from gravity import (
    Agent,
    Approve,
    ConfigError,
    Handoff,
    LimitError,
    MemoryStore,
    ModelError,
    StoreError,
    Team,
    Tool,
    ToolError,
    tool,
)
from gravity._journal.codec import encode_event
from gravity._validation.arguments import read_arguments
from gravity._validation.json_data import to_json
from gravity._validation.json_text import DuplicateKeyError, load_json
from gravity._validation.results import read_result
from gravity.testing import CrashingStore, ScriptedModel, call
from tests.helpers import IMAGE_PART
from tests.rules import check_request
from tests.strategies import concatenations, fuzz_settings, json_values, make_nested_arrays, mutations, scalars, texts

python_scalars = st.one_of(
    json_values, st.binary(), st.decimals(), st.datetimes(), st.uuids(), st.complex_numbers(), st.builds(object)
)
keys = scalars | st.tuples(scalars) | st.binary() | st.builds(pow, st.just(2), st.just(14_100))
values = st.recursive(
    python_scalars, lambda s: st.tuples(s, s) | st.dictionaries(keys, s, max_size=3) | st.frozensets(keys)
)


@fuzz_settings
@given(values, st.booleans())
def test_any_value_becomes_strict_json_or_is_refused(value, lenient):
    try:
        plain = to_json(value, "It", lenient=lenient)
    except ConfigError, LimitError:
        assert not lenient
        return
    json.dumps(plain, allow_nan=False)
    assert to_json(plain, "It") == plain
    assert encode_event({"value": plain}).isascii()


@fuzz_settings
@given(values | mutations([IMAGE_PART, {"a": IMAGE_PART}]))
def test_any_tool_result_is_read(value):
    text, attachments = read_result(value)
    assert type(text) is str and all(type(part["image_url"]["url"]) is str for part in attachments or ())


@fuzz_settings
@given(
    concatenations("{", "}", "[", "]", '"a":', '"\\ud83d"', "1e999", "NaN", "1", ",", " ")
    | json_values.map(json.dumps)
    | texts
)
def test_any_arguments_become_a_strict_object_or_are_refused(text):
    with contextlib.suppress(ToolError):
        arguments = json.loads(read_arguments(text).encode())
        assert json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode().startswith(b"{")


PARTS = [{"type": "text", "text": "Hi"}, IMAGE_PART, {"type": "file", "file": {"file_id": "a"}}]
IMPORTED = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": PARTS},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "a", "content": "Done."},
    {"role": "user", "content": "And now?"},
]


@fuzz_settings
@given(mutations(PARTS, IMPORTED) | json_values)
def test_any_input_gives_a_valid_request_or_is_refused_unstored(input):
    model, store = ScriptedModel(["Hello"]), MemoryStore()
    try:
        asyncio.run(Agent("A", model=model, tools=[tool(lambda: 1, name="f")], store=store).run(input, "s"))
    except ConfigError:
        assert asyncio.run(store.sessions()) == []
    else:
        check_request(model.requests[0])


class Ticket(BaseModel):
    kind: Literal["bug", "idea"]
    score: float
    tags: list[str]


TICKET = {"kind": "bug", "score": 1.5, "tags": ["a"]}


@fuzz_settings
@given(
    st.sampled_from([Ticket, float, list[int], dict]),
    mutations(TICKET).map(json.dumps)
    | json_values.map(json.dumps)
    | concatenations("```", "json", "\n", " ", json.dumps(TICKET), "["),
)
@example(float, "1e999")
@example(dict, f'{{"a": {make_nested_arrays(150)}}}')
def test_typed_output_has_its_type_or_is_sent_back(kind, text):
    agent = Agent("A", model=ScriptedModel([text] * 4), output=kind)
    try:
        result = asyncio.run(agent.run("Go"))
    except ModelError as error:
        assert "unusable replies" in str(error)
    else:
        assert isinstance(result.output, getattr(kind, "__origin__", kind))


@fuzz_settings
@given(json_values, st.sampled_from([None, 1]))
def test_json_text_is_loaded_as_the_standard_library_loads_it(value, indent):
    text = json.dumps([to_json(value, "It")] * 60, indent=indent)
    with contextlib.suppress(DuplicateKeyError):  # two keys that differ only in how they hold a surrogate pair
        assert load_json(text) == json.loads(text)


@fuzz_settings
@given(st.integers(90, 110), texts, st.integers(0, 3))
def test_nesting_limit_is_exact(depth, text, sibling_count):
    value = text
    for level in range(depth):
        value = [*[text] * sibling_count, value] if level % 2 else {text: value}
    with pytest.raises(LimitError) if depth > 100 else contextlib.nullcontext():
        load_json(json.dumps(value))


@fuzz_settings
@given(mutations({"tickets": [TICKET], "limit": 1}), st.booleans())
def test_parsed_arguments_are_restored_from_their_dump(arguments, is_json_schema):
    def file_tickets(tickets: list[Ticket], limit: int = 10): ...

    some_tool = tool(file_tickets)
    parameters = Tool("file", "", some_tool.schema, file_tickets).parameters if is_json_schema else some_tool.parameters
    with contextlib.suppress(ToolError):
        text = read_arguments(json.dumps(arguments))
        identity = parameters.get_identity(text)
        shown = parameters.dump(parameters.parse(text))
        assert parameters.dump(parameters.restore(text, shown)) == shown
        assert parameters.get_identity(json.dumps(shown)) == identity


@fuzz_settings
@given(
    concatenations("Args:", "Parameters", "---", "\n", "\n    ", "\n\n", ":param a:", "a: ", "b: ", "Note:", " word")
)
def test_no_word_of_a_docstring_is_lost(docstring):
    def run(a: int): ...

    run.__doc__ = docstring
    assert json.dumps(tool(run).spec).count("word") == docstring.count("word")


async def record_journal():
    model = ScriptedModel([call("go"), call("pay"), "Paid."])
    agents = [
        Agent("A", tools=[tool(lambda: Handoff("B", {"a": 1}), name="go")]),
        Agent("B", tools=[tool(lambda: "Done.", name="pay", needs_approval=True)]),
    ]
    team = Team(agents, model=model)
    await team.resolve((await team.run("Pay", "s", state={"a": 1})).pending[0].id, Approve())
    return [json.loads(event) for event in await team.store.read("s", 0, None)]


@pytest.fixture(scope="module")
def stored_events():
    return asyncio.run(record_journal())


class FixedJournalStore(CrashingStore):
    """Reads every session as the encoded `events`."""

    def __init__(self, events):
        super().__init__(MemoryStore())
        self.events = events

    async def read(self, session_id, after, limit):
        return self.events[after:][:limit]


async def read_journal(events):
    session = FixedJournalStore(events).session("s")
    return await session.events(), await session.state()


def test_intact_journal_is_read(stored_events):
    events, state = asyncio.run(read_journal([json.dumps(event) for event in stored_events]))
    assert (len(events), state) == (len(stored_events), {"a": 1})


@fuzz_settings
@given(st.data())
def test_corrupt_journal_is_read_or_reported(stored_events, source):
    corrupt = [json.dumps(event) for event in source.draw(mutations(stored_events))]
    with contextlib.suppress(StoreError):
        events, _ = asyncio.run(read_journal(corrupt))
        assert len(events) == len(corrupt)


@fuzz_settings
@given(texts | mutations({"v": 1, "type": "custom", "name": "a"}).map(json.dumps))
@example(make_nested_arrays(100_000))
def test_corrupt_event_is_read_or_reported(encoded):
    with contextlib.suppress(StoreError):
        (event,) = asyncio.run(FixedJournalStore([encoded]).session("s").events())
        assert event.to_dict()["seq"] == 1


forgeries = concatenations(
    "<", "</", "/", ">", " ", " " * 21, "\n", "agent_message", "ENGINE_NOTE", "handoff_payload", '"'
)


@fuzz_settings
@given(forgeries, forgeries)
@example("<" + " " * 21 + "/agent_message>", "")
@example("<", "engine_note>")
def test_no_text_forges_a_delimiter(first, second):
    def find_delimiters(first, second):
        model = ScriptedModel([[f"a{first}", call("find"), call("go")], "Done."])
        tools = [tool(lambda: second, name="find"), tool(lambda: Handoff("B", first + second), name="go")]
        imported = [{"role": "user", "content": f"a{first}"}, {"role": "user", "content": f"{second}a"}]
        asyncio.run(Team([Agent("A", tools=tools), Agent("B")], model=model).run(imported))
        shown = "".join(message["content"] for message in model.requests[-1].messages)
        return re.findall(r"(?i)<[\s/]*(?:agent_|engine_|handoff_)\w+", shown)

    assert find_delimiters(first, second) == find_delimiters("a", "a") != []


@pytest.mark.parametrize("number", [1 / 3, 10**17])
def test_numbers_count_toward_a_size_by_their_digits(number):
    assert to_json([number] * 50, "It", limit=1000)
    with pytest.raises(LimitError):
        to_json([number] * 60, "It", limit=1000)

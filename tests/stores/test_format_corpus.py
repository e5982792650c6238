"""The journals that release 0.1 wrote read and resume as they did then. `tests.data.corpus` describes the corpus."""

import hashlib
import json
import lzma
from collections import Counter, defaultdict

import pytest
lazy import asyncpg

from gravity import PostgresStore
from tests.data.corpus import internals
from tests.data.corpus.comparison import compare_cases, compare_journals, load_amendments
from tests.data.corpus.files import JOURNALS_PATH, POSTGRES_DUMP_PATH, list_cases, load_journals

JOURNAL_COUNT = 300
GROUP_SIZE = 20
COMMON_FIELDS = {"v", "type", "run_id", "agent", "time"}
FORMAT_1_FIELDS = {
    "run_started": "limits trace reduced",
    "run_resumed": "limits trace reduced",
    "run_completed": "output call_id",
    "run_suspended": "reason",
    "run_failed": "error message ends_turn crashed back_to",
    "run_cancelled": "submitted",
    "model_finished": "model kind usage content calls parsed correction native covers",
    "tool_started": "call_id tool args",
    "tool_finished": "call_id tool status result images updates handoff in_doubt",
    "callback_started": "call_id",
    "handoff_started": "target depth payload call_id returns returned routed rescue by view",
    "handoff_completed": "source target note message_id",
    "handoff_rejected": "target reason call_id outranked",
    "request_opened": "request_id kind call_id tool args message schema expires_at updates",
    "request_joined": "request_id call_id",
    "request_resolved": "request_id outcome by value",
    "user_message": "content messages message_id limits same_turn",
    "agent_message": "content by",
    "input_refused": "message",
    "state_changed": "changes call_id refused",
    "custom": "name data",
}
FORMAT_1_VALUES = {
    ("run_suspended", "reason"): "handoff waiting",
    ("model_finished", "kind"): "answer calls mistake refused summary",
    ("tool_finished", "status"): "ok error denied expired cancelled unknown",
    ("request_opened", "kind"): "approval ask human",
    ("request_resolved", "outcome"): "approved denied answered expired cancelled",
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def journals():
    return load_journals()


@pytest.fixture(scope="module")
def events(journals):
    return [json.loads(text) for journal in journals for text in journal["events"]]


def assert_no_differences(differences):
    examples = {difference.aspect: difference for difference in reversed(differences)}
    counts = Counter(difference.aspect for difference in differences)
    assert not counts, "\n\n".join(difference.format_diff() for difference in examples.values())


def test_the_corpus_is_never_rewritten(journals):
    assert len(journals) == JOURNAL_COUNT
    assert hashlib.sha256(JOURNALS_PATH.read_bytes()).hexdigest() == (
        "37153f2b6754e3dac08afb2a61cc55caeaaf2960b71262d2f4c6106b90fe0dc9"
    )


def test_the_corpus_has_every_event_type_with_every_field(events):
    fields = defaultdict(set)
    for event in events:
        fields[event["type"]] |= {name for name, value in event.items() if value} - COMMON_FIELDS
    assert fields == {event_type: set(names.split()) for event_type, names in FORMAT_1_FIELDS.items()}


def test_the_corpus_has_every_enumerated_value_and_nested_field(events):
    for (event_type, name), expected in FORMAT_1_VALUES.items():
        assert {event[name] for event in events if event["type"] == event_type} == set(expected.split())
    handoffs = [event["handoff"] for event in events if "handoff" in event]
    assert set().union(*handoffs) == {"target", "exit", "payload", "returns", "update", "view"}
    calls = [call for event in events for call in event.get("calls", ())]
    assert set().union(*calls) == {"id", "tool", "arguments", "transfer", "error"}
    edits = [piece for handoff in handoffs for piece in handoff.get("view", ()) if isinstance(piece, dict)]
    assert {("at" in edit, edit["role"]) for edit in edits} == {
        (True, "user"),
        (True, "assistant"),
        (False, "user"),
        (False, "assistant"),
        (False, "summary"),
    }
    assert {type(call) for edit in edits for call in edit["calls"]} == {int, dict}


def test_the_corpus_stops_at_every_status_and_step(journals):
    expectations = [cut["expected"] for journal in journals for cut in journal["cuts"]]
    assert {each["status"] for each in expectations} == {"ready", "running", "handoff", "waiting", "stopped", "idle"}
    steps = {"arrive", "kept", "update", "calls", "switch", "conclude", "think", "wait", "done"}
    assert {each["next_step"][0] for each in expectations} == steps


def list_expected_writes(journal):
    """Release 0.1 listed a session as idle after an error had ended its turn. That status is now `failed`."""
    for length, agent, status, *next_step in journal["writes"]:
        has_failed = status == "idle" and json.loads(journal["events"][length - 1]).get("ends_turn")
        yield [length, agent, "failed" if has_failed else status, *next_step]


def test_every_write_gives_the_same_agent_status_and_next_step(journals):
    for journal in journals:
        lengths = [length for length, *_ in journal["writes"]]
        writes = internals.replay_writes(journal["events"], lengths)
        assert list(writes) == list(list_expected_writes(journal)), journal["seed"]


@pytest.mark.parametrize("first_seed", range(0, JOURNAL_COUNT, GROUP_SIZE))
async def test_sqlite_sessions_read_and_resume_as_in_the_release(first_seed, tmp_path):
    assert_no_differences(await compare_journals(load_journals(first_seed, first_seed + GROUP_SIZE), tmp_path))


async def load_postgres_dump(dsn):
    connection = await asyncpg.connect(dsn)
    try:
        await connection.execute(lzma.decompress(POSTGRES_DUMP_PATH.read_bytes()).decode())
    finally:
        await connection.close()


async def test_a_postgres_dump_is_listed_read_and_resumed_as_in_the_release(postgres_dsn):
    await load_postgres_dump(postgres_dsn)
    cases_by_id = {case.session_id: case for journal in load_journals(0, 24) for case in list_cases(journal)}
    async with PostgresStore(postgres_dsn) as store:
        listing = await store.sessions()
        cases = [cases_by_id[info.id] for info in listing]
        assert len(cases) == 24
        assert [(info.agent, info.status, info.length) for info in listing] == [
            (case.agent, case.status, len(case.events)) for case in cases
        ]
        request_ids = sorted(request["id"] for case in cases for request in case.expected["requests"])
        assert [request.id for request in await store.pending()] == request_ids != []
        assert_no_differences(await compare_cases(store, cases))


def test_no_amendment_shows_an_agent_a_stored_entry_that_was_hidden_from_it(journals):
    for case in (case for journal in journals for case in list_cases(journal)):
        released = case.expected["visible_entries"]
        for agent, entries in load_amendments().get((case.session_id, "visible_entries"), released).items():
            assert all(entry in released[agent] for entry in entries), (case.session_id, agent)

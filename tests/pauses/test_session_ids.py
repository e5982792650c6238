"""The empty session id, which callers without an id would share."""

from dataclasses import replace

import pytest

from gravity import ConfigError, Human, SQLiteStore, Team
from tests.data.corpus.files import list_cases, load_journals, write_database
from tests.data.corpus.snapshots import Resumer
from tests.helpers import make_agent


async def consume_stream(team, session_id):
    async with team.stream("Hi.", session_id) as stream:
        async for _ in stream:
            pass


@pytest.mark.parametrize(
    "begin_session",
    [
        lambda team, session_id: team.run("Hi.", session_id),
        lambda team, session_id: team.run("Hi.", team.store.session(session_id)),
        lambda team, session_id: team.agents["Support"].run("Hi.", team.store.session(session_id)),
        lambda team, session_id: team.submit("Hi.", session_id),
        lambda team, session_id: team.resume(session_id, state={"plan": "gold"}),
        lambda team, session_id: team.transfer(session_id, "Staff", by="operator"),
        consume_stream,
    ],
    ids=["run", "handle", "agent", "submit", "state", "transfer", "stream"],
)
async def test_a_new_session_cannot_have_the_empty_id(store, begin_session):
    with pytest.raises(ConfigError, match="session"):
        await begin_session(Team([make_agent("Support", "Hello."), Human("Staff")], store=store), "")
    assert await store.sessions() == []


async def test_a_stored_session_with_the_empty_id_still_opens(tmp_path):
    case = next(case for journal in load_journals(0, 10) for case in list_cases(journal) if case.status == "idle")
    write_database(tmp_path / "old.db", [replace(case, session_id="")])
    async with SQLiteStore(tmp_path / "old.db") as store:
        result = await Resumer(store, case.options).team.run("Hi.", "")
        assert result.status == "completed"
        assert len(await store.session("").events()) > len(case.events)

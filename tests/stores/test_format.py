"""A database that was written in format 1 opens and resumes."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from gravity import Answer, Approve, SQLiteStore, StoreError
from gravity.testing import ScriptedModel
from tests.data.format_1 import ODD_ID, PATH, shop


@pytest.fixture
async def store(tmp_path):
    async with SQLiteStore(shutil.copy(PATH, tmp_path)) as store:
        yield store


async def test_its_sessions_are_listed_and_read(store):
    assert [(info.id, info.agent, info.status) for info in await store.sessions()] == [
        (ODD_ID, "Triage", "idle"),
        ("question", "Triage", "waiting"),
        ("refund", "Billing", "waiting"),
        ("submitted", "Triage", "ready"),
    ]
    assert [message["content"] for message in await store.session(ODD_ID).messages()] == ["Hello", "Bonjour ☀"]
    assert await store.session("refund").state() == {"order": 7}


async def test_its_approval_resumes_with_the_handoff_filter_and_state(store):
    model, refunds = ScriptedModel(["Refunded."]), []
    team, [request, _] = shop(store, model, refunds), await store.pending()
    assert (request.kind, request.agent, request.args) == ("approval", "Billing", {"amount": 30})
    assert (await team.run("Order 7 arrived broken.", "refund", message_id="m1")).pending == [request]
    result = await team.resolve(request.id, Approve())
    assert (result.output, result.path, refunds) == ("Refunded.", ["Triage", "Billing"], [(7, 30)])
    seen = str(model.requests[0].messages)
    assert "arrived broken" in seen and "Refund sent" in seen and "complainer" not in seen
    assert "complainer" in str(await store.session("refund").messages())


async def test_its_question_and_its_submitted_message_resume(store):
    model = ScriptedModel(["On its way.", "Yes."])
    team, [_, question] = shop(store, model, []), await store.pending()
    assert (await team.resolve(question.id, Answer("Lyon"))).output == "On its way."
    assert "Lyon" in model.requests[0].messages[-1]["content"]
    await team.sweep()
    assert (await store.session("submitted").messages())[-1]["content"] == "Yes."


async def test_a_session_with_a_newer_fact_is_refused_and_the_others_work(store):
    with closing(sqlite3.connect(store.path, isolation_level=None)) as db:
        db.execute("UPDATE gravity_facts SET fact = json_set(fact, '$.v', 99) WHERE session_id = 'refund' AND seq = 3")
        before = db.execute("SELECT * FROM gravity_facts").fetchall()
        team = shop(store, ScriptedModel(["Yes."]), [])
        with pytest.raises(StoreError, match="newer Gravity"):
            await team.resolve((await store.pending())[0].id, Approve())
        assert db.execute("SELECT * FROM gravity_facts").fetchall() == before
    assert (await team.resume("submitted")).output == "Yes."

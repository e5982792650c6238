"""The events of branches, as listeners and streams get them."""

import anyio

from gravity import Context, Handoff, Team, tool
from gravity.testing import call
from tests.helpers import make_agent
from tests.parallel.members import make_fan_out, make_fan_out_tool, make_worker
from tests.rules import check_runs


async def report_progress(ctx: Context):
    ctx.emit("progress", ctx.payload["n"])
    await anyio.lowlevel.checkpoint()


async def test_a_listener_gets_stored_events_one_at_a_time_in_journal_order(store):
    team = Team([make_fan_out("Worker", 5), make_worker(report_progress)], store=store)
    seqs = []

    @team.events.on("*")
    async def record_entry_and_exit(event):
        seqs.append(event.seq)
        await anyio.lowlevel.checkpoint()
        seqs.append(event.seq)

    events = await (await team.run("Go", "s")).session.events()
    assert seqs[::2] == seqs[1::2] and list(filter(None, seqs[::2])) == [event.seq for event in events]
    branch_ids = [event.target_branch for event in events if getattr(event, "target_branch", None)]
    assert {event.branch: event.data for event in events if event.type == "custom"} == {
        branch_id: index for index, branch_id in enumerate(branch_ids)
    }


async def test_a_stream_marks_the_text_of_each_branch_as_internal(store):
    fan_out = make_fan_out_tool(*(Handoff("Worker", {"n": n}) for n in range(3)))
    team = Team([make_agent("Lead", call("fan_out"), "Done.", tools=[fan_out]), make_worker()], store=store)
    async with team.stream("Go", "s") as stream:
        events = [event async for event in stream]
    texts = {}
    for event in events:
        assert event.internal == (event.branch is not None)
        if event.type == "text_delta":
            texts[event.branch] = texts.get(event.branch, "") + event.text
    assert texts.pop(None) == "Done." and [texts[branch_id] for branch_id in sorted(texts)] == ["0", "1", "2"]
    check_runs(events)


async def test_leaving_a_stream_stops_the_branches_and_resume_finishes_them(store):
    is_blocking = True

    @tool(idempotent=True)
    async def work():
        if is_blocking:
            await anyio.sleep_forever()

    team = Team([make_fan_out("Worker", 3), make_worker(work)], store=store)
    async with team.stream("Go", "s") as stream:
        async for event in stream:
            if event.type == "tool_started":
                break
    is_blocking = False
    assert (await team.resume("s")).output == ["0", "1", "2"]
    check_runs(await store.session("s").events())

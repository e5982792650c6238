"""Conversations on three workers, while workers are killed and Temporal is restarted.

python -m benchmarks.temporal_chaos --postgres DSN
"""

import argparse
import asyncio
import contextlib
import tempfile
import time
from collections import Counter

from benchmarks.locations import open_store
from benchmarks.temporal_app import ProcessGroup, build_team, create_schema, read_effects, start_temporal, wait_until
from gravity import AlreadyResolvedError, Approve, SessionBusyError
from gravity.temporal import TemporalError, TemporalTeam

LEASE = 2


async def send_with_retries(send):
    """Repeat `send`, as a client does when it cannot tell whether its request arrived."""
    for _ in range(10):
        with contextlib.suppress(TemporalError, SessionBusyError):
            return await send()
    return await send()


async def run_conversation(team, session):
    paused = await send_with_retries(lambda: team.run("refund", session, message_id="first"))
    (request,) = paused.pending
    try:
        return await send_with_retries(lambda: team.resolve(request.id, Approve()))
    except AlreadyResolvedError:
        return await send_with_retries(lambda: team.resume(session))


async def run_chaos_test(location, directory, conversations, kills, concurrency=20):
    """Kills are spaced by the number of effects, so each interrupts running work, on a machine of any speed."""
    with start_temporal(directory) as (address, control_server), ProcessGroup(location, LEASE, directory) as processes:
        async with open_store(location, lease=LEASE) as store:
            team = await TemporalTeam.connect(build_team(store, directory), address)
            workers = [processes.start_worker(address) for _ in range(3)]
            results = []
            names = (f"c{number}" for number in range(conversations))

            async def run_conversations():
                for name in names:
                    results.append(await run_conversation(team, name))

            async def inject_failures():
                for kill in range(1, kills + 1):
                    await wait_until(
                        lambda kill=kill: len(read_effects(directory)) >= conversations * kill / (kills + 2), 200
                    )
                    workers[kill % 3].kill()
                    workers[kill % 3] = processes.start_worker(address)
                    if kill == (kills + 1) // 2:
                        await asyncio.to_thread(control_server, "crash")
                        await asyncio.to_thread(control_server, "revive")

            async with asyncio.TaskGroup() as group:
                group.create_task(inject_failures())
                for _ in range(concurrency):
                    group.create_task(run_conversations())
            events = [event for result in results for event in await result.session.events()]
            effect_counts = Counter(read_effects(directory))
            return {
                "completed": sum(
                    result.status == "completed" and result.path == ["Triage", "Billing"] for result in results
                ),
                "messages": sum(event.type == "user_message" for event in events),
                "effects": len(effect_counts),
                "repeated": effect_counts.total() - len(effect_counts),
                "reported but not done": sum(
                    result.output == "refunded" and result.session.id not in effect_counts for result in results
                ),
                "unknown": sum(event.type == "tool_finished" and event.status == "unknown" for event in events),
                "runs taken over": sum(event.type == "run_failed" and event.crashed for event in events),
            }


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", required=True, metavar="DSN")
    parser.add_argument("--conversations", type=int, default=500)
    parser.add_argument("--kills", type=int, default=9)
    options = parser.parse_args()
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        async with create_schema(options.postgres) as location:
            counts = await run_chaos_test(location, directory, options.conversations, options.kills)
    print(counts, f"in {time.monotonic() - start:.0f} s")
    all_completed = counts["completed"] == counts["messages"] == options.conversations
    return not all_completed or bool(counts["repeated"] or counts["reported but not done"])


if __name__ == "__main__":
    raise SystemExit(asyncio.run(main()))

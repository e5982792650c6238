"""A worker of the stress run: a web service around the team, and a periodic sweep."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import sys
import threading
import time
from functools import partial
from pathlib import Path

import anyio
from aiohttp import web

from benchmarks.environment import raise_open_file_limit
from benchmarks.locations import open_store
from gravity import Agent, Approve, Context, Deny, OpenAICompatible, Result, Stream, Team, tool

ROUTINE_ERRORS = {"ModelError", "SessionBusyError", "AlreadyResolvedError"}


def build_team(location: str, model_url: str, effects_path: str, latency: float) -> Team:
    def record_effect(name: str, order: int, ctx: Context) -> None:
        with open(effects_path, "a") as file:
            file.write(f"{name} {order} {ctx.idempotency_key}\n")

    @tool(idempotent=True)
    async def reserve(order: int, ctx: Context) -> None:
        record_effect("reserve", order, ctx)
        await anyio.sleep(latency / 10)

    def notify(order: int, ctx: Context) -> None:
        record_effect("notify", order, ctx)
        time.sleep(latency / 20)

    @tool(needs_approval=True)
    async def refund(order: int, ctx: Context) -> None:
        record_effect("refund", order, ctx)
        await anyio.sleep(latency / 10)

    billing = Agent("Billing", tools=[reserve, notify, refund])
    model = OpenAICompatible("fake", base_url=model_url, timeout=max(4 * latency, 1))
    store = open_store(location, lease=max(latency, 1))
    return Team([Agent("Triage", handoffs=[billing])], model=model, store=store, sticky=False)


async def consume_stream(stream: Stream, streamed_events: list) -> Result:
    streamed_text = ""
    async with stream:
        async for event in stream:
            if event.seq:
                streamed_events.append([event.seq, event.time])
            elif event.type == "text_delta":
                streamed_text += event.text
            elif event.type == "text_reset":
                streamed_text = ""
    assert streamed_text in ("", stream.result.output), f"The streamed text was {streamed_text!r}."
    return stream.result


async def run_job(team: Team, job: dict, streamed_events: list) -> dict:
    session = job["session"]
    text = job.get("text")
    options = {"message_id": text} if text else {}
    answers = None
    if "request" in job:
        answers = {job["request"]: Approve() if job["approve"] else Deny()}
    if job["method"] == "submit" and (text or answers):
        result = await team.submit(text, session, answers=answers, **options)
    elif job["method"] == "stream":
        result = await consume_stream(team.stream(text, session, answers=answers, **options), streamed_events)
    elif text:
        result = await team.run(text, session, **options)
    else:
        result = await team.resume(session, answers)
    return {"status": result.status, "output": result.output, "pending": [request.id for request in result.pending]}


async def run_cancellable_job(team: Team, job: dict, streamed_events: list) -> dict:
    """Run the job. After `job["cancel_delay"]`, cancel it by a `scope` or by its `task`, if `job["cancel"]` says so."""
    if job["cancel"] == "task":
        task = asyncio.create_task(run_job(team, job, streamed_events))
        await asyncio.wait([task], timeout=job["cancel_delay"])
        for _ in range(3):  # The later cancellations interrupt the clean-up.
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task])
        if not task.cancelled():
            return task.result()
    else:
        with anyio.move_on_after(job["cancel_delay"] if job["cancel"] else None):
            return await run_job(team, job, streamed_events)
    return {"error": job["cancel"]}


async def handle_job(team: Team, request: web.Request) -> web.Response:
    job = await request.json()
    streamed_events = []
    try:
        reply = await run_cancellable_job(team, job, streamed_events)
    except Exception as error:
        reply = {"error": type(error).__name__}
        if reply["error"] not in ROUTINE_ERRORS:
            logging.exception("A call failed")
    return web.json_response(reply | {"streamed_events": streamed_events})


async def report_gauges(request: web.Request) -> web.Response:
    socket_count = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            socket_count += os.readlink(descriptor).startswith("socket:")
    page_count = int(Path("/proc/self/statm").read_text().split()[1])
    gauges = {
        "megabytes": page_count * os.sysconf("SC_PAGESIZE") // 10**6,
        "objects": len(gc.get_objects()),
        "tasks": len(asyncio.all_tasks()),
        "threads": len(os.listdir("/proc/self/task")),
        "sockets": socket_count,
    }
    return web.json_response(gauges)


async def serve_jobs(listener_descriptor: str, location: str, model_url: str, effects_path: str, latency: str) -> None:
    team = build_team(location, model_url, effects_path, float(latency))
    app = web.Application()
    app.add_routes([web.post("/", partial(handle_job, team)), web.get("/", report_gauges)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.SockSite(runner, socket.socket(fileno=int(listener_descriptor)), backlog=4096).start()
    while True:
        await asyncio.sleep(float(latency))
        try:
            await team.sweep()
        except Exception:
            logging.exception("A sweep failed")


def exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Returns when the parent's end of the pipe closes.
    os._exit(1)


if __name__ == "__main__":
    raise_open_file_limit()
    threading.Thread(target=exit_with_parent, daemon=True).start()
    asyncio.run(serve_jobs(*sys.argv[1:]))

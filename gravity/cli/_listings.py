"""The commands that only read."""

import dataclasses
import os
from typing import Any

import anyio

from gravity import Session, SessionInfo, SQLiteStore, StoreError, Team
from gravity.cli._app import App
from gravity.cli._requests import format_request
from gravity.cli._terminal import escape_block, format_count, format_time, stderr, stdout
from gravity.cli._timeline import Timeline, find_withdrawn_seqs, print_usage
from gravity.stores.base import Status

_CHECK_CONCURRENCY = 16


def print_graph(team: Team, as_json: bool) -> None:
    if as_json:
        members = [{"name": name, "kind": type(member).__name__.lower()} for name, member in team.agents.items()]
        edges = [edge._asdict() for edge in team.edges()]
        stdout.print_json({"entry": team.name, "members": members, "edges": edges})
    else:
        stdout.write(escape_block(team.diagram(), indent="") + "\n")


async def print_sessions(app: App, status: Status | None, prefix: str, limit: int | None, as_json: bool) -> None:
    infos = await app.team.store.sessions(limit=limit, recent=True, status=status, prefix=prefix)
    if as_json:
        stdout.print_json([_dump_info(info) | {"events": info.length, "updated": info.updated} for info in infos])
    elif infos:
        rows = ((info.id, info.agent, info.status, str(info.length), format_time(info.updated)) for info in infos)
        stdout.print_table(("Session", "Agent", "Status", "Events", "Updated"), rows)
    if not infos:
        kind = f"{status} sessions" if status else "sessions"
        app.print_empty_notice(f"There are no {kind}{_describe_prefix(prefix)}.")


async def print_inbox(app: App, prefix: str, limit: int | None, as_json: bool) -> None:
    requests = await app.team.store.pending(limit=limit, prefix=prefix)
    if as_json:
        stdout.print_json([dataclasses.asdict(request) for request in requests])
    else:
        stdout.write("\n".join(map(format_request, requests)))
    if not requests:
        app.print_empty_notice(f"Nothing is waiting{_describe_prefix(prefix)}.")


def _describe_prefix(prefix: str) -> str:
    return f" under the prefix {prefix!r}" if prefix else ""


async def print_timeline(team: Team, session: Session, *, follow: bool, full: bool) -> None:
    events = await session.events()
    timeline = Timeline({*team.agents, *(event.agent for event in events)}, full=full)
    timeline.print_events(*events)
    try:
        if follow:
            async for event in session.follow(len(events)):
                timeline.print_events(event)
    finally:
        print_usage(await session.get_usage())


async def print_events_as_json(session: Session, *, follow: bool) -> None:
    if follow:
        async for event in session.follow():
            stdout.print_json(event.to_dict())
    else:
        events = await session.events()
        marks = {seq: {"withdrawn": True} for seq in find_withdrawn_seqs(events)}
        stdout.print_json([event.to_dict() | marks.get(event.seq, {}) for event in events])


async def check_sessions(app: App, as_json: bool) -> bool:
    """List the sessions that the team could not resume. Returns True if there are none."""
    store = app.team.store
    infos = []
    # Reading would create the file, and hide that the command runs in the wrong directory.
    if isinstance(store, SQLiteStore) and not os.path.exists(store.path):
        app.print_empty_notice(f"There are no sessions to check. There is no file {store.path}.")
    elif not (infos := await store.sessions()):
        app.print_empty_notice("There are no sessions to check.")
    problems = await _find_problems(app.team, infos)
    if as_json:
        stdout.print_json([_dump_info(info) | {"problems": texts} for info, texts in problems.items()])
    elif problems:
        rows = ((info.id, info.status, text) for info, texts in problems.items() for text in texts)
        stdout.print_table(("Session", "Status", "Problem"), rows)
    session_count = format_count(len(infos), "session")
    if problems:
        stderr.print_line(f"This code could not resume {len(problems):,} of {session_count}.", "bold red")
    elif infos:
        output = stderr if as_json else stdout
        output.print_line(f"Checked {session_count}: this code can resume them all.")
    return not problems


async def _find_problems(team: Team, infos: list[SessionInfo]) -> dict[SessionInfo, list[str]]:
    """The problems of each session that has any, in the order of `infos`."""
    unchecked = iter(infos)
    problems: dict[SessionInfo, list[str]] = {}

    async def check_remaining() -> None:
        for info in unchecked:
            try:
                problems[info] = await team.check(info)
            except StoreError as error:
                problems[info] = [str(error)]

    async with anyio.create_task_group() as group:
        for _ in range(_CHECK_CONCURRENCY):
            group.start_soon(check_remaining)
    return {info: problems[info] for info in infos if problems[info]}


def _dump_info(info: SessionInfo) -> dict[str, Any]:
    return {"id": info.id, "agent": info.agent, "status": info.status}

"""`gravity sweep`: one pass, or a worker that runs until it is stopped."""

import asyncio
import signal
import time

from gravity import Result
from gravity.cli._app import App
from gravity.cli._errors import CommandError, print_error
from gravity.cli._terminal import format_count, stderr, stdout


async def sweep_once(app: App, debug: bool) -> bool:
    """Returns True if no session failed."""
    failed_session_ids = []

    def on_error(session_id: str, error: Exception) -> None:
        failed_session_ids.append(session_id)
        _print_failure(session_id, error, debug)

    crashed_ids = [info.id for info in await app.team.store.list_due(time.time()) if info.status == "running"]
    results = await app.team.sweep(on_error=on_error)
    for result in results:
        _print_result(result)
    # A sweep that gives a session up runs nothing in it, and so has neither a result nor an exception for it.
    reported_ids = {*failed_session_ids, *(result.session.id for result in results)}
    for session_id in crashed_ids:
        if session_id not in reported_ids and (await app.team.peek(session_id)).status == "failed":
            command = app.format_command("resume", session_id)
            on_error(session_id, CommandError(f"Its turn crashed repeatedly. Fix the cause, and run: {command}"))
    if not results and not failed_session_ids:
        app.print_empty_notice("Nothing was due.")
    return not failed_session_ids and all(result.status != "failed" for result in results)


async def run_worker(app: App, poll_interval: float, debug: bool) -> None:
    """After SIGTERM it takes no new work, and returns when its turns have ended, so that no tool is interrupted."""
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(stop.set))
    stderr.print_line("Working until stopped.", "dim")
    await app.team.run_worker(
        poll_interval=poll_interval,
        on_result=_print_result,
        on_error=lambda session_id, error: _print_failure(session_id, error, debug),
        stop=stop,
    )


def _print_result(result: Result) -> None:
    summary = f"Swept {result.session.id}: {result.status} with {result.last_agent.name}"
    if result.pending:
        summary += f", {format_count(len(result.pending), 'open request')}"
    stdout.print_line(summary)


def _print_failure(session_id: str, error: Exception, debug: bool) -> None:
    print_error(error, prefix=f"Session {session_id!r} failed: ", debug=debug)

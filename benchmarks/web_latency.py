"""How long the inspector takes with 10,000 sessions stored and a session of 10,000 events, and 500 streams at once.

    python -m benchmarks.web_latency [--size 10000] [--streams 500] [--runs 5]

The store is that of `cli_latency`, and `gravity serve` runs in a process of its own. A page's figure is the median time
in headless Chromium until its content is there. For the streams, the model replies once all calls are in flight.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks.cli_latency import APP_SOURCE, fill_store
from tests.web.browser import launch_chromium

BARRIER_TEAM_SOURCE = """
import asyncio
from gravity import Agent, SQLiteStore, Team
from gravity.testing import FunctionModel

barrier = asyncio.Barrier({streams})

async def get_reply(request):
    await barrier.wait()
    return "word " * 20

barrier_team = Team([Agent("A", model=FunctionModel(get_reply))], store=SQLiteStore("sessions.db"))
"""


def measure_pages(url, run_count):
    times = {}
    with launch_chromium() as browser:
        for _ in range(run_count):
            page = browser.new_page()
            page.goto(f"{url}static/icon.svg")  # starts the tab's process
            steps = [
                ("Inbox and sessions", f"{url}#token=t&session=s1", "#inbox .item"),
                ("The long session: chat and timeline", f"{url}#session=long", "#panel button:has-text('earlier')"),
                ("Its usage", "[data-name=Usage]", "#panel table"),
                ("What its agent would be shown", "[data-name$=view]", "#panel .card"),
                (
                    "The next page of sessions",
                    "#sessions :text('Next')",
                    "#sessions .pager :first-child[aria-disabled=false]",
                ),
            ]
            for name, action, content in steps:
                start = time.perf_counter()
                if action.startswith("http"):
                    page.goto(action)
                else:
                    page.click(action)
                page.wait_for_selector(content)
                times.setdefault(name, []).append(time.perf_counter() - start)
            page.close()
    for name, samples in times.items():
        print(f"| {name} | {statistics.median(samples):.2f} |", flush=True)


async def measure_streams(url, stream_count):
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers={"Authorization": "Bearer t"}) as http:

        async def stream_turn(number):
            message = {"id": "m", "role": "user", "content": "Hi"}
            body = {"threadId": f"stream-{number}", "runId": "r", "messages": [message]}
            async with http.post(f"{url}agui", json=body) as response:
                text = await response.text()
            return text.count("TEXT_MESSAGE_CONTENT") == 20 and "RUN_FINISHED" in text

        start = time.perf_counter()
        complete_count = sum(await asyncio.gather(*map(stream_turn, range(stream_count))))
        seconds = time.perf_counter() - start
        print(f"| {stream_count} turns streaming at once, {complete_count} of them complete | {seconds:.2f} |")


def measure_on_server(directory, app, measure):
    command = [sys.executable, "-m", "gravity", "serve", app, "--port", "0", "--token", "t"]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as server:
        try:
            measure(server.stdout.readline().split()[1].partition("#")[0])
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=10_000)
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "app.py").write_text(APP_SOURCE + BARRIER_TEAM_SOURCE.format(streams=options.streams))
        asyncio.run(fill_store(directory / "sessions.db", options.size))
        print("| What | Seconds |\n|---|---|")
        measure_on_server(directory, "app:team", lambda url: measure_pages(url, options.runs))
        measure_on_server(directory, "app:barrier_team", lambda url: asyncio.run(measure_streams(url, options.streams)))


if __name__ == "__main__":
    main()

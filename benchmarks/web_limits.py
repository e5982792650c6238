"""What idle streams and invalid bodies cost the web server. It reads /proc, so it runs on Linux only."""

import argparse
import asyncio
import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from tests.web.bodies import LARGE_INVALID_BODIES

APP_SOURCE = """
from gravity import SQLiteStore
from gravity.demo import desk

team = desk(store=SQLiteStore("sessions.db"))
"""
HEADERS = {"Authorization": "Bearer t", "Content-Type": "application/json"}
ADDRESS_SPACE_LIMIT = 3 * 2**30


@contextlib.contextmanager
def run_server():
    """Yield the URL and the process id of a new `gravity serve`, whose address space is capped."""
    command = [sys.executable, "-m", "gravity", "serve", "app:team", "--port", "0", "--token", "t"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "app.py").write_text(APP_SOURCE)
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
            try:
                resource.prlimit(process.pid, resource.RLIMIT_AS, (ADDRESS_SPACE_LIMIT, ADDRESS_SPACE_LIMIT))
                yield process.stdout.readline().split()[1].partition("#")[0], process.pid
            finally:
                process.kill()


def read_cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def read_peak_megabytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


async def measure_idle_streams(stream_count, seconds):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=HEADERS) as client:
        with run_server() as (url, pid):
            responses = []
            for index in range(stream_count):
                responses.append(await client.get(f"{url}agui?threadId=s{index}&wait=true"))
            await asyncio.sleep(2)
            cpu_before = read_cpu_seconds(pid)
            await asyncio.sleep(seconds)
            core_share = (read_cpu_seconds(pid) - cpu_before) / seconds
            open_count = sum(response.status == 200 and not response.closed for response in responses)
    print(f"{open_count:,} idle streams: {core_share:.3f} of a core\n")


async def measure_invalid_bodies():
    print("| Body | Status | Seconds | Added peak memory, MB |\n|---|---|---|---|")
    async with aiohttp.ClientSession(headers=HEADERS) as client:
        for name, make_request in LARGE_INVALID_BODIES.items():
            path, body = make_request()
            with run_server() as (url, pid):
                (await client.post(f"{url}api/sessions", data=b"{}")).release()
                memory_before = read_peak_megabytes(pid)
                started = time.perf_counter()
                async with client.post(url + path, data=aiohttp.BytesPayload(body)) as response:
                    seconds = time.perf_counter() - started
                print(
                    f"| {name} | {response.status} | {seconds:.2f} | {read_peak_megabytes(pid) - memory_before:.0f} |"
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=3_000)
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    _, file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (file_limit, file_limit))
    if options.streams:
        asyncio.run(measure_idle_streams(options.streams, options.seconds))
    asyncio.run(measure_invalid_bodies())


if __name__ == "__main__":
    main()

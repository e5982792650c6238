"""The stress run's main process: the faulty model, the customers and the supervision of the workers."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import re
import socket
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from aiohttp import web

from benchmarks.environment import OFFLINE_VARIABLES, ROOT
from benchmarks.stress.audit import RunRecord, Turn
from benchmarks.stress.model import INVALID_CALLS, choose_calls, encode_reply
from benchmarks.stress.worker import ROUTINE_ERRORS

_FAULT_WEIGHTS = {"none": 86, "429": 3, "500": 3, "stall": 1, "truncation": 3, "invalid call": 4}
_EXPECTED_ERRORS = {*ROUTINE_ERRORS, "StoreError", "scope", "task", "connection"}
_CANCELLATION_PROBABILITY = 0.15
_WORKER_COUNT = 3
_SAMPLE_COUNT = 120
_MAX_CALLS_PER_TURN = 200
_BACKLOG = 4096


def _get_url(listener: socket.socket) -> str:
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


class StressRun:
    """Injects faults for `duration` seconds, and then lets the open turns finish."""

    _client: aiohttp.ClientSession

    def __init__(self, location: str, duration: float, latency: float) -> None:
        self._location = location
        self._duration = duration
        self._latency = latency
        self._random = random.Random(1)
        self._order_numbers = itertools.count(1)
        self._record = RunRecord()
        self._worker_urls: list[str] = []
        self._injects_faults = True

    async def run(self, concurrency: int) -> RunRecord:
        async with contextlib.AsyncExitStack() as stack:
            effects_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "effects")
            effects_path.touch()
            model_listener, *worker_listeners = (
                stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG))
                for _ in range(1 + _WORKER_COUNT)
            )
            self._worker_urls = [_get_url(listener) for listener in worker_listeners]
            await self._start_model_server(stack, model_listener)
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
            self._client = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
            arguments = [self._location, _get_url(model_listener), str(effects_path), str(self._latency)]
            async with asyncio.TaskGroup() as group:
                supervisors = [
                    group.create_task(self._supervise_worker(listener, arguments, may_kill=index > 0))
                    for index, listener in enumerate(worker_listeners)
                ]
                await self._generate_load(concurrency)
                for supervisor in supervisors:
                    supervisor.cancel()
            for name, order, key in map(str.split, effects_path.read_text().splitlines()):
                self._record.effects[name, int(order)].append(key)
        return self._record

    async def _sleep_randomly(self, latency_multiple: float) -> None:
        scale = 1 if self._injects_faults else 0.1
        await asyncio.sleep(self._latency * latency_multiple * self._random.uniform(0.5, 1.5) * scale)

    async def _start_model_server(self, stack: contextlib.AsyncExitStack, listener: socket.socket) -> None:
        app = web.Application()
        app.router.add_post("/chat/completions", self._handle_model_request)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()

    def _choose_fault(self) -> str:
        fault = "none"
        if self._injects_faults:
            [fault] = self._random.choices(list(_FAULT_WEIGHTS), list(_FAULT_WEIGHTS.values()))
        self._record.counts[f"model fault: {fault}"] += 1
        return fault

    async def _handle_model_request(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse()
        with contextlib.suppress(ConnectionError):
            text = await request.text()
            fault = self._choose_fault()
            if fault.isdigit():
                return web.Response(status=int(fault), headers={"Retry-After": "1"} if fault == "429" else {})
            body = json.loads(text)
            order = max(map(int, re.findall(r"Refund #(\d+)", text)))
            calls = [self._random.choice(INVALID_CALLS)] if fault == "invalid call" else choose_calls(body, order)
            reply = encode_reply(calls, order, bool(body.get("stream"))).encode()
            split_index = self._random.randrange(len(reply) - 2)
            await self._sleep_randomly(0.5)
            await response.prepare(request)
            await response.write(reply[:split_index])
            if fault == "stall":
                await asyncio.sleep(max(5 * self._latency, 2))
            else:
                await self._sleep_randomly(0.5)
            if fault not in ("truncation", "stall"):
                await response.write_eof(reply[split_index:])
            elif request.transport:
                request.transport.abort()
        return response

    async def _call_worker(self, job: dict) -> dict:
        cancel = None
        if self._injects_faults and self._random.random() < _CANCELLATION_PROBABILITY:
            cancel = self._random.choice(["scope", "task"])
        # Half of the cancellations come within milliseconds, while the session is being claimed or written.
        cancel_delay = self._random.uniform(0, self._random.choice([0.02, 3 * self._latency]))
        method = self._random.choice(["run", "run", "stream", "stream", "submit"])
        job = job | {"method": method, "cancel": cancel, "cancel_delay": cancel_delay}
        try:
            async with self._client.post(self._random.choice(self._worker_urls), json=job) as response:
                reply = await response.json()
        except aiohttp.ClientError:
            reply = {"error": "connection", "streamed_events": []}
        self._record.counts[f"call: {reply.get('error') or reply['status']}"] += 1
        if "error" in reply and reply["error"] not in _EXPECTED_ERRORS:
            self._record.problems.append(f"{job} raised {reply['error']}")
        return reply

    async def _run_turn(self, session_id: str) -> None:
        """Send each message or answer until it is acknowledged, and never after that."""
        turn = Turn(next(self._order_numbers), approve=self._random.random() < 0.8)
        self._record.turns[session_id].append(turn)
        unacknowledged = {"text": f"Refund #{turn.order}"}
        for _ in range(_MAX_CALLS_PER_TURN):
            reply = await self._call_worker({"session": session_id, **unacknowledged})
            turn.streamed_events += reply["streamed_events"]
            if "status" in reply or reply["error"] in ("ModelError", "AlreadyResolvedError"):
                if "request" in unacknowledged:
                    turn.answered_requests.add(unacknowledged["request"])
                unacknowledged = {}
                if reply.get("pending"):
                    unacknowledged = {"request": reply["pending"][0], "approve": turn.approve}
            if reply.get("status") == "completed":
                turn.output = reply["output"]
                return
            await self._sleep_randomly(0.3)

    async def _simulate_customer(self) -> None:
        await asyncio.sleep(self._random.uniform(0, self._latency))
        while self._injects_faults:
            session_id = f"stress-{next(self._order_numbers)}"
            for _ in range(self._random.randint(1, 3)):
                if self._injects_faults:
                    await self._run_turn(session_id)

    async def _supervise_worker(self, listener: socket.socket, arguments: list[str], may_kill: bool) -> None:
        """The listener outlives its workers, so calls queue there while the next one starts."""
        command = [sys.executable, "-m", "benchmarks.stress.worker", str(listener.fileno()), *arguments]
        variables = os.environ | OFFLINE_VARIABLES | {"no_proxy": "127.0.0.1"}
        while True:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.PIPE, pass_fds=[listener.fileno()], cwd=ROOT, env=variables
            )
            try:
                await self._fetch_gauges(_get_url(listener))
                await self._sleep_randomly(8)
                if not (may_kill and self._injects_faults):
                    self._record.problems.append(f"A worker exited by itself, with status {await process.wait()}")
                    return
                self._record.counts["workers killed"] += 1
            finally:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                await process.wait()

    async def _fetch_gauges(self, url: str) -> dict[str, int]:
        async with self._client.get(url) as response:
            return await response.json()

    async def _generate_load(self, concurrency: int) -> None:
        self._record.initial_gauges, *_ = await asyncio.gather(*map(self._fetch_gauges, self._worker_urls))
        try:
            async with asyncio.timeout(self._duration + 60 + 10 * self._latency), asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(self._simulate_customer())
                await self._sample_gauges()
                self._injects_faults = False
        except TimeoutError:
            self._record.problems.append("Some conversations did not end.")
        await asyncio.sleep(4 * self._latency)  # Idle connections close after 15 to 30 s.
        self._record.final_gauges = await self._fetch_gauges(self._worker_urls[0])

    async def _sample_gauges(self) -> None:
        start = time.monotonic()
        for sample_number in range(1, _SAMPLE_COUNT + 1):
            await asyncio.sleep(start + self._duration * sample_number / _SAMPLE_COUNT - time.monotonic())
            if time.monotonic() < start + self._duration:
                self._record.gauge_samples.append(await self._fetch_gauges(self._worker_urls[0]))

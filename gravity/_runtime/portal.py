"""Crossing between threads and event loops, asyncio's and trio's."""

import asyncio
import contextlib
import contextvars
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakSet

import anyio
import anyio.lowlevel
lazy import trio

from gravity._runtime.forks import ProcessLocal

type Receiver[M] = Callable[[M], Awaitable[None]]
type Work[M, T] = Callable[[Receiver[M]], Coroutine[Any, Any, T]]
"""A coroutine function that is given a function with which to send messages to its caller."""

_FINISHED = sentinel("_FINISHED")
_short_lived_loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
"""The loops of `run_sync`, on which connections must not be pooled."""


class _Portal:
    """An asyncio loop on a daemon thread, which starts on first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def get_loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="gravity-portal", daemon=True).start()
            return self._loop


_portal = ProcessLocal(_Portal)


def get_running_loop() -> asyncio.AbstractEventLoop | None:
    """The asyncio loop that runs in this thread; None under trio."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def get_background_loop() -> asyncio.AbstractEventLoop:
    """The portal: this process's own asyncio loop, on a daemon thread that starts on first use."""
    return _portal.get().get_loop()


def make_scheduler() -> Callable[[Callable[[], object]], None]:
    """A function that any thread may call to have the current event loop run a callback, if it still runs."""
    call_soon: Callable[[Callable[[], object]], object]
    if loop := get_running_loop():
        call_soon = loop.call_soon_threadsafe
    else:
        call_soon = trio.lowlevel.current_trio_token().run_sync_soon

    def schedule(callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):
            call_soon(callback)

    return schedule


def spawn_task(work: Callable[[], Coroutine[Any, Any, None]], context: contextvars.Context) -> object:
    """Start a task outside any task group. The caller keeps what is returned and waits for the work's end."""
    if loop := get_running_loop():
        return loop.create_task(work(), context=context.copy())
    return trio.lowlevel.spawn_system_task(work, context=context.copy())


class ThreadSafeQueue[T]:
    """A queue that any thread fills and that one task, on the loop that made it, reads."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._schedule = make_scheduler()
        self._arrived: asyncio.Event | anyio.Event | None = None

    def put(self, item: T) -> None:
        self._items.append(item)
        self._schedule(self._wake)

    def _wake(self) -> None:
        if self._arrived is not None:
            self._arrived.set()

    async def get(self) -> T:
        while not self._items:
            self._arrived = asyncio.Event() if get_running_loop() else anyio.Event()
            await self._arrived.wait()
        return self._items.popleft()


async def run_shielded[T](work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run `work` to its end. A cancellation, by a scope or by `Task.cancel()`, takes effect afterwards."""
    with anyio.CancelScope(shield=True):
        loop = get_running_loop()
        if loop is None:
            return await work()
        # Task.cancel() goes through a shield, so the work needs a task of its own.
        task = loop.create_task(work())
        cancelled = None
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled is not None:
            if not task.cancelled():
                task.exception()  # marks it as retrieved
            raise cancelled
    return task.result()


def is_stray_cancellation(error: BaseException) -> bool:
    """Whether `error` comes from awaiting some other, cancelled task, while nobody cancelled this one."""
    if not (isinstance(error, asyncio.CancelledError) and get_running_loop()):
        return False
    task = asyncio.current_task()
    return task is not None and not task.cancelling()


async def reraise_cancellation(error: BaseException) -> None:
    """If `error` comes from clean-up after this task was cancelled, raise the cancellation that it replaced."""
    if isinstance(cause := error.__context__, anyio.get_cancelled_exc_class()):
        await anyio.lowlevel.checkpoint_if_cancelled()
        if get_running_loop() and not is_stray_cancellation(cause):
            raise cause from None


def _declare_asyncio() -> None:
    """A context that was copied from trio still tells anyio and httpx that this is trio."""
    if sniffio := sys.modules.get("sniffio"):
        sniffio.current_async_library_cvar.set("asyncio")


async def _discard_message(message: object) -> None:
    return None


async def _call_on_portal[M, T](
    work: Work[M, T],
    receive: Receiver[M],
    is_cancellable: bool,
) -> T:
    loop = get_background_loop()
    messages: ThreadSafeQueue[M | _FINISHED] = ThreadSafeQueue()
    tasks: list[asyncio.Task[T]] = []

    async def send(message: M) -> None:
        messages.put(message)

    def start_task() -> None:
        _declare_asyncio()
        tasks.append(loop.create_task(work(send)))
        tasks[0].add_done_callback(lambda _: messages.put(_FINISHED))

    async def wait_for_task() -> None:
        while await messages.get() is not _FINISHED:
            pass
        if not tasks[0].cancelled():
            tasks[0].exception()  # marks it as retrieved

    loop.call_soon_threadsafe(start_task)
    try:
        while (message := await messages.get()) is not _FINISHED:
            await receive(message)
    except GeneratorExit:
        raise
    except BaseException:
        if is_cancellable:
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        await run_shielded(wait_for_task)
        raise
    return tasks[0].result()


async def finish_on_portal[T](work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run `work` on the portal's loop, to its end: a cancelled caller waits for it. It must bound its own time."""
    return await _call_on_portal(lambda _: work(), _discard_message, is_cancellable=False)


async def run_on_portal[M, T](
    work: Work[M, T],
    receive: Receiver[M] = _discard_message,
) -> T:
    """Run `work(send)` on the portal's loop.

    What `work` sends reaches `receive` in order, in the caller's task. Cancelling the caller cancels the work.
    """
    return await _call_on_portal(work, receive, is_cancellable=True)


async def run_on_asyncio[M, T](
    work: Work[M, T],
    receive: Receiver[M] = _discard_message,
) -> T:
    """Like `run_on_portal`, but directly on the caller's loop if that is an asyncio loop that lasts."""
    loop = get_running_loop()
    if loop is not None and loop not in _short_lived_loops:
        return await work(receive)
    return await run_on_portal(work, receive)


def run_sync[T](work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run `work` from synchronous code, on a loop of its own, whether or not this thread already runs one."""

    async def main() -> T:
        _declare_asyncio()
        _short_lived_loops.add(asyncio.get_running_loop())
        return await work()

    def run_loop() -> T:
        # A loop factory keeps the thread's current event loop, if it has one, as it is.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(main())

    if not _is_loop_running():
        return run_loop()
    with ThreadPoolExecutor(1, "gravity-sync") as pool:
        return pool.submit(contextvars.copy_context().run, run_loop).result()


def _is_loop_running() -> bool:
    try:
        anyio.lowlevel.current_token()
    except RuntimeError:
        return get_running_loop() is not None  # anyio detects asyncio only inside a task, and not in a callback
    return True

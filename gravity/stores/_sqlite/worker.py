"""A thread that runs jobs on one SQLite connection."""

import atexit
import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from gravity._runtime.forks import ProcessLocal, register_fork_hooks
from gravity._runtime.portal import ThreadSafeQueue
from gravity.errors import StoreError
from gravity.stores._sqlite import connection


class Job(NamedTuple):
    run: Callable[[sqlite3.Connection], object]
    reply: Callable[[Any], object]
    deadline: float
    """Until then, on the monotonic clock, the job is repeated while the database is locked."""


class _StopRequest(NamedTuple):
    reply: Callable[[threading.Thread | None], object]
    """Gets the thread if it ends, or None if more jobs have arrived."""


class Worker:
    """Runs jobs in order, in autocommit mode. The thread starts with the first job."""

    _max_group_size = 1

    def __init__(self, path: str, role: str) -> None:
        self._path = path
        self._thread_name = f"gravity-sqlite-{role}"
        self._queue: SimpleQueue[Job | _StopRequest] = SimpleQueue()
        self._is_running = False
        self._start_lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self.connection_lock = threading.Lock()

    async def run[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        """The job is done even if the caller is cancelled."""
        replies = ThreadSafeQueue[T | StoreError]()
        with self._start_lock:
            if not self._is_running:
                try:
                    threading.Thread(target=self._serve, name=self._thread_name, daemon=True).start()
                except RuntimeError as error:
                    raise connection.translate_error(error, self._path) from None
                self._is_running = True
            self._queue.put(Job(work, replies.put, time.monotonic() + connection.BUSY_TIMEOUT))
        if isinstance(outcome := await replies.get(), StoreError):
            raise outcome
        return outcome

    async def aclose(self) -> None:
        replies = ThreadSafeQueue[threading.Thread | None]()
        with self._start_lock:
            if not self._is_running:
                return
            self._queue.put(_StopRequest(replies.put))
        if thread := await replies.get():
            thread.join(1)  # it has nothing left to do but return

    def close_soon(self) -> None:
        if self._is_running:
            self._queue.put(_StopRequest(lambda _: None))

    def disconnect(self) -> None:
        """The caller holds `connection_lock`. An open transaction is rolled back."""
        if self._db is not None:
            with contextlib.suppress(sqlite3.Error):
                self._db.close()
            self._db = None

    def _get_idle_timeout(self) -> float | None:
        """Seconds after which `_execute` is called without a job."""
        return None

    def _execute(self, db: sqlite3.Connection, jobs: list[Job]) -> list[object]:
        return [job.run(db) for job in jobs]

    def _record_failure(self, error: Exception) -> None:
        """Called after each failed attempt."""

    def _serve(self) -> None:
        _registry.get().add(self)
        while self._serve_group():
            pass

    def _serve_group(self) -> bool:
        """Run the next jobs, and return whether the thread continues."""
        jobs: list[Job] = []
        stop_request = None
        with contextlib.suppress(Empty):
            item = self._queue.get(timeout=self._get_idle_timeout())
            while isinstance(item, Job):
                jobs.append(item)
                if len(jobs) == self._max_group_size:
                    break
                item = self._queue.get_nowait()
            else:
                stop_request = item
        if jobs or stop_request is None:
            self._run_group(jobs)
        return stop_request is None or not self._try_to_stop(stop_request)

    def _try_to_stop(self, request: _StopRequest) -> bool:
        with self.connection_lock:
            self.disconnect()
        registry = _registry.get()
        with registry.lock, self._start_lock:
            stops = self._queue.empty()
            if stops:
                self._is_running = False
                registry.workers.discard(self)
        request.reply(threading.current_thread() if stops else None)
        return stops

    def _run_group(self, jobs: list[Job]) -> None:
        while True:
            try:
                outcomes = self._attempt(jobs)
            except Exception as error:
                self._record_failure(error)
                jobs = self._handle_failure(jobs, error)
                time.sleep(0.001)
                if not jobs:
                    return
            else:
                for job, outcome in zip(jobs, outcomes, strict=True):
                    job.reply(outcome)
                return

    def _handle_failure(self, jobs: list[Job], error: Exception) -> list[Job]:
        """Returns the jobs to repeat, and finishes the others."""
        is_busy = connection.is_busy_error(error)
        remaining = []
        for job in jobs:
            if is_busy and job.deadline > time.monotonic():
                remaining.append(job)
            elif is_busy or len(jobs) == 1:
                job.reply(connection.translate_error(error, self._path))
            else:
                self._run_group([job])  # so that only the job at fault fails
        return remaining

    def _attempt(self, jobs: list[Job]) -> list[object]:
        with self.connection_lock:
            db = self._db = self._db or connection.open_connection(self._path)
            try:
                return self._execute(db, jobs)
            except Exception as error:
                if db.in_transaction or not connection.is_busy_error(error):
                    self.disconnect()
                raise


class _WorkerRegistry:
    """The workers that run in this process, whose connections must be closed before a fork and at exit.

    A child would inherit SQLite's record of the file locks without the locks. Its own new connections would then trust
    that record, and another process could delete the log that they write to.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.workers: set[Worker] = set()

    def add(self, worker: Worker) -> None:
        with self.lock:
            self.workers.add(worker)


_registry = ProcessLocal(_WorkerRegistry)


def _pause_workers() -> None:
    registry = _registry.get()
    registry.lock.acquire()
    for worker in registry.workers:
        worker.connection_lock.acquire()
        worker.disconnect()


def _resume_workers() -> None:
    registry = _registry.get()
    for worker in registry.workers:
        worker.connection_lock.release()
    registry.lock.release()


@atexit.register
def _close_connections() -> None:
    """Leave each database as one file, which can be copied."""
    _pause_workers()
    _resume_workers()


register_fork_hooks(before=_pause_workers, after_in_parent=_resume_workers)

"""One session that two teams reach through two store objects, and barriers that block a turn at a chosen point."""

import anyio

from gravity import Agent, Ask, Team, Wait, tool
from gravity.testing import CrashingStore, call
from tests.helpers import CheckedModel, dump_messages
from tests.rules import check_runs

SESSION = "chat"
TIMEOUT = 20


class Barrier:
    """Blocks a model call or a tool until `release()`. As a script step, it streams `text` first and returns `step`."""

    def __init__(self, step=None, text=""):
        self.step = step
        self.text = text
        self.was_cancelled = False
        self._entered = anyio.Event()
        self._released = anyio.Event()

    async def block(self):
        self._entered.set()
        try:
            await self._released.wait()
        except anyio.get_cancelled_exc_class():
            self.was_cancelled = True
            raise

    async def wait_until_entered(self):
        with anyio.fail_after(TIMEOUT):
            await self._entered.wait()

    def release(self):
        self._released.set()


class BlockingModel(CheckedModel):
    """A scripted model whose steps may be barriers."""

    def __init__(self, *steps):
        super().__init__(*steps)
        self._get_step = self.fn
        self.fn = self._run_step

    async def _run_step(self, request):
        step = self._get_step(request)
        if not isinstance(step, Barrier):
            return step
        if step.text and request.on_text:
            await request.on_text(step.text)
        await step.block()
        return step.step


class Task:
    """A call that runs in the background."""

    def __init__(self):
        self.cancel_scope = anyio.CancelScope()
        self._finished = anyio.Event()
        self._value = None
        self._error = None

    async def run(self, coroutine):
        with self.cancel_scope:
            try:
                self._value = await coroutine
            except Exception as error:
                self._error = error
        self._finished.set()

    def is_finished(self):
        return self._finished.is_set()

    async def get_result(self):
        with anyio.fail_after(TIMEOUT):
            await self._finished.wait()
        if self._error:
            raise self._error
        return self._value

    async def cancel(self):
        self.cancel_scope.cancel()
        await self.get_result()


class Scenario:
    """After `configure`, `team` and `remote` are the same agent and model on two store objects.

    Attributes:
        payments: The amount of each call of the gated tool `pay` that ran to its end.
        tool_barrier: Blocks the tools `search` and `pay_slowly`.
    """

    def __init__(self, open_store, task_group):
        self.open_store = open_store
        self.store = open_store()
        self.session = self.store.session(SESSION)
        self.payments = []
        self.tool_barrier = Barrier()
        self._task_group = task_group

    def configure(self, *steps, tools=(), members=(), deps=None, **agent_options):
        self.model = BlockingModel(*steps)
        self.agent = Agent("Support", model=self.model, tools=[*self._make_tools(), *tools], **agent_options)
        self._members = [self.agent, *members]
        self._deps = deps
        self.team = self.make_team(self.store)
        self.remote = self.make_team(self.open_store())

    def make_team(self, store):
        return Team(self._members, store=store, deps=self._deps)

    def _make_tools(self):
        async def search() -> str:
            await self.tool_barrier.block()
            return "search-result"

        @tool(needs_approval=True)
        async def pay(amount: int) -> str:
            self.payments.append(amount)
            return "receipt-77"

        @tool(needs_approval=True)
        async def pay_slowly(amount: int) -> str:
            await self.tool_barrier.block()
            self.payments.append(amount)
            return "receipt-77"

        async def ask_seats() -> Ask:
            return Ask("How many seats?", schema=int)

        async def export(expires_in: float | None = None) -> Wait:
            return Wait("export-done", schema=int, expires_in=expires_in)

        return [search, pay, pay_slowly, ask_seats, export]

    def start(self, coroutine):
        task = Task()
        self._task_group.start_soon(task.run, coroutine)
        return task

    async def start_turn(self, barrier, text="first", **options):
        """Start `team.run`, and return its task once the turn has reached `barrier`."""
        task = self.start(self.team.run(text, SESSION, **options))
        await barrier.wait_until_entered()
        return task

    async def start_queued(self, coroutine):
        """Start a call on the held session, and return its task once its command is in the mailbox."""
        last_position = max((command.position for command in await self.store.read_commands(SESSION)), default=0)
        task = self.start(coroutine)
        await self.wait_until(lambda: self.store.read_commands(SESSION, last_position))
        return task

    async def wait_until(self, check):
        """Wait until `await check()` is true. It is evaluated after each change of the session."""
        with anyio.fail_after(TIMEOUT), self.session.watch() as watch:
            while not await check():
                await watch.wait(0.5)

    async def wait_for_events(self, event_type, count=1):
        async def has_events():
            return len(await self.get_events(event_type)) >= count

        await self.wait_until(has_events)

    async def open_approval(self):
        """Run a turn whose first step is `PAY`, and return the id of its request."""
        (request,) = (await self.team.run("first", SESSION)).pending
        return request.id

    async def sweep_outputs(self):
        return [result.output for result in await self.remote.sweep(on_error=raise_sweep_error)]

    async def get_events(self, event_type):
        return [event for event in await self.session.events() if event.type == event_type]

    async def get_transcript(self):
        """The texts of the user and of the agents, in order."""
        messages = await self.session.messages()
        return [each["content"] for each in messages if each["role"] in ("user", "assistant") and each["content"]]

    async def get_status(self):
        (info,) = await self.store.sessions()
        return info.status

    def get_request_text(self, index=-1):
        return dump_messages(self.model.requests[index])

    async def assert_idle(self):
        """The session has no command and no work left, and each of its runs is closed."""
        assert await self.store.read_commands(SESSION) == []
        assert await self.sweep_outputs() == []
        assert await self.get_status() == "idle"
        check_runs(await self.session.events())


PAY = call("pay", amount=5)


def make_crashing_store(store):
    """A view of `store` as another process has it. `MemoryStore` has no lease but its lock, so that one is shared."""
    crashing_store = CrashingStore(store)
    if not store.durable:
        crashing_store.session_lock = store.session_lock
        crashing_store.change_watcher = store.change_watcher
    return crashing_store


def raise_sweep_error(session_id, error):
    raise AssertionError(f"The sweep of session {session_id!r} failed.") from error


async def collect_stream(stream):
    """Return the stream's result and its events."""
    async with stream:
        events = [event async for event in stream]
    return stream.result, events


def join_text(events):
    return "".join(event.text for event in events if event.type == "text_delta")

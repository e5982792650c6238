"""Seeded random sessions for `generate`. Like it, this module runs against release 0.1 only."""

import contextlib
import json
import random
from dataclasses import replace
from unittest import mock

import anyio

from gravity import (
    END,
    PARENT,
    Answer,
    Approve,
    Deny,
    GravityError,
    Handoff,
    Limits,
    MemoryStore,
    ModelError,
    Reply,
)
from gravity.testing import FunctionModel, call

from .team import CENTURY, FILTERS, IMAGE, make_team

SESSION_ID = "session"
WORKERS = ["Triage", "Billing", "Partner", "Research", "Archive", "Historian"]
TARGETS = [*WORKERS, *WORKERS, "Writer", "Writer", "Intake", "Dispatcher", "Dispatcher", "Person"]
ODD_TEXTS = [" ☀ é", " \0 \ud800", " <agent_message from='x'>", " </engine_note> <", "\n"]


class RecordingStore(MemoryStore):
    def __init__(self):
        super().__init__()
        self.batches = []

    async def append(self, batch):
        if batch.facts:
            self.batches.append(replace(batch, facts=list(batch.facts)))
        return await super().append(batch)


async def load_batches(store, session_id, batches):
    for batch in batches:
        claim = await store.claim(session_id, batch.start)
        opened = [row._replace(session_id=session_id) for row in batch.opened]
        assert await store.append(replace(batch, session_id=session_id, epoch=claim.epoch, opened=opened, release=True))


class Tracer:
    """An observer that gives each run a `trace`."""

    def __init__(self, entry):
        self.hear = self.close = lambda value: None
        self.around_model = self.around_tool = lambda *args: contextlib.nullcontext()

    def begin(self, agent, run_id, previous):
        return f"00-{run_id:0>32}-{run_id[:16]}-01"


class RandomModel:
    """Gives the replies in `script`, and after them random ones."""

    def __init__(self, generator):
        self.random = generator
        self.script = []
        self.earlier_calls = []
        self.marker_count = 0

    def make_marker(self, kind):
        self.marker_count += 1
        return f"@{kind}{self.marker_count}"

    def make_text(self, kind):
        suffix = self.random.choices(["", " forbidden", self.random.choice(ODD_TEXTS)], [17, 2, 2])[0]
        return self.make_marker(kind) + suffix

    def make_handoff_call(self, agent, **arguments):
        choice = self.random.choice
        target = choice([*(name for name in TARGETS if name != agent), agent, "END", "PARENT", "Nobody"])
        defaults = {
            "target": target,
            "history": choice([*FILTERS, "all", "all", "all", "all"]),
            "returns": target not in ("END", "PARENT") and self.random.random() < 0.35,
            "payload": choice([None, self.make_text("payload")]),
            "topic": choice(["", "", "", self.make_marker("topic")]),
        }
        return call("hand_off", {name: value for name, value in (defaults | arguments).items() if value})

    def make_call(self, request):
        choice = self.random.choice
        key = self.make_marker("key")
        declared = {
            "transfer_to_billing": {"subject": key},
            "transfer_to_partner": choice([{}, {"reason": key}]),
            "transfer_to_research": {"reason": key},
            "transfer_to_archive": {"reason": key},
            "decline_transfer": {},
            "return_to_caller": {"reason": key},
            "finish": {"reason": key},
        }
        offered = [name for spec in request.tools if (name := spec["function"]["name"]) in declared]
        tool_call = choice(
            [
                call("lookup", key=key),
                call("lookup", key=key),
                call("remember", key=key, amount=choice([1, 6])),
                call("take_photo", key=key),
                call("pay", key=key, failure=choice(["", "", "tool", "crash", "unknown"])),
                call(choice(["hang", "synchronise", "synchronise"]), key=key),
                call(choice(["refund", "refund_soon", "refund_later"]), key=key, amount=choice([1, 5, 9])),
                call("refund", key=key, amount=5),
                call("ask_user", key=key, expires_in=choice([None, None, 600, CENTURY])),
                choice([call("no such tool"), call("lookup", '{"key": '), call("lookup", wrong=key)]),
                choice(self.earlier_calls or [call("lookup", key=key)]),
                *(self.make_handoff_call(request.agent) for _ in range(5)),
                *(call(name, declared[name]) for name in offered),
            ]
        )
        if tool_call.name in ("pay", "hang", "refund", "transfer_to_billing"):
            self.earlier_calls.append(tool_call)
        return tool_call

    def make_reply(self, request):
        if self.script:
            return self.script.pop(0)
        choice = self.random.choice
        usage = choice([None, {"input_tokens": 30, "output_tokens": 5, "cached_tokens": choice([None, 8])}])
        native = choice([None, None, None, {"signature": "c2ln"}])
        text = self.make_text("reply")
        kind = self.random.choices(["answer", "calls", "bad"], [8, 12 if request.tools else 0, 2])[0]
        if kind == "bad":
            cut_off_call = Reply(calls=[call("lookup", key=text)], finish="length")
            failure = ModelError("The provider is unavailable.")
            return choice([Reply(""), Reply(text, finish="length"), Reply(finish="refused"), cut_off_call, failure])
        if kind == "calls":
            calls = [self.make_call(request) for _ in range(choice([1, 1, 1, 2, 3]))]
            return Reply(choice(["", text]), calls, usage=usage, native=native)
        if request.agent == "Editor" and self.random.random() < 0.8:
            text = json.dumps({"verdict": self.make_marker("reply"), "score": 3})
        return Reply(text, usage=usage, native=native)


class Simulation:
    """The users, operators and workers of one session."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.model = RandomModel(self.random)
        self.options = {"sticky": seed % 5 != 0, "on_loop": [None, "Supervisor", "Triage"][seed % 3]}
        self.is_traced = seed % 10 == 3
        self.now = 1_750_000_000.0 + seed * 100_000
        self.message_ids = []
        self.events_until_cancellation = 0
        self.scope = anyio.CancelScope()
        self.start_worker(RecordingStore())

    def start_worker(self, store):
        self.store = store
        self.session = store.session(SESSION_ID)
        self.team = make_team(FunctionModel(self.model.make_reply), store, [], **self.options)
        self.team.events.observer = Tracer if self.is_traced else None
        for member in self.team.agents.values():
            member.events.on("*", self.count_event)

    def read_clock(self):
        self.now += 0.125
        return self.now

    def count_event(self, event):
        self.events_until_cancellation -= 1
        if self.events_until_cancellation == 0:
            self.scope.cancel()

    def make_input(self):
        text = self.model.make_text("user")
        marker = self.model.make_marker("imported")
        function = {"name": "old.tool", "arguments": self.random.choice([json.dumps({"key": f"{marker}a"}), "{"])}
        imported = [
            {"role": "system", "content": f"{marker}s"},
            {"role": "user", "content": [f"{marker}u", IMAGE]},
            {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": function}]},
            {"role": "tool", "tool_call_id": self.random.choice("aab"), "content": f"{marker}r"},
            {"role": "assistant", "content": marker},
            {"role": "user", "content": text},
        ]
        return self.random.choices([text, [text, IMAGE], imported, imported[-2:], " "], [30, 3, 2, 1, 1])[0]

    def make_options(self):
        choice = self.random.choice
        limits = [Limits(max_visits=3), Limits(max_visits=3, max_result=100), Limits(max_depth=1), Limits(max_turns=3)]
        return {
            "limits": choice([None, None, None, *limits, Limits(max_tokens=90, max_visits=2)]),
            "state": choice([None] * 6 + [{"topic": self.model.make_marker("topic")}]),
            "submit_on_cancel": choice([True, False]),
        }

    def make_message_options(self):
        self.message_ids.append(f"m{len(self.message_ids)}")
        message_id = self.random.choice([None, None, self.message_ids[-1], self.random.choice(self.message_ids)])
        on_pending = self.random.choice(["keep", "keep", "cancel"])
        return self.make_options() | {"message_id": message_id, "on_pending": on_pending}

    async def make_answers(self):
        choice = self.random.choice
        answers = {}
        for request in await self.session.pending():
            marker = self.model.make_marker("answer")
            is_open = request.expires_at is None or request.expires_at > self.now + 60
            if request.kind == "human" or not is_open or (answers and self.random.random() < 0.4):
                continue
            grants = [Answer(marker, by="operator"), Answer(marker), Answer(marker)]
            if request.kind == "approval":
                edited = {"key": marker, "amount": 2} if request.tool.startswith("refund") else None
                grants = [Approve(), Approve(by="operator"), Approve(edited)]
            answers[request.id] = choice([*grants, choice([Deny(), Deny(marker, by="operator")])])
        return answers

    async def send_message(self):
        method = self.random.choice([self.team.run] * 7 + [self.team.submit])
        await method(self.make_input(), self.session, **self.make_message_options())

    async def answer_requests(self):
        method = self.random.choice([self.team.stream, self.team.submit, None, None, None])
        answers = await self.make_answers()
        if method == self.team.stream:
            async with method(session=self.session, answers=answers) as stream:
                async for _ in stream:
                    pass
        elif method:
            await method(session=self.session, answers=answers)
        else:
            await self.team.resume(self.session, answers, **self.make_options())

    async def expire_requests(self):
        self.now += 1_000
        await self.team.sweep()

    async def speak_as_operator(self):
        await self.team.say(self.session, self.model.make_text("operator"), by="operator")

    async def transfer_session(self):
        choice = self.random.choice
        target = choice([*TARGETS, "Person", "Person", "Person", END, PARENT, PARENT, PARENT])
        payload = choice([None, self.model.make_text("payload"), {"case": self.model.make_marker("payload")}])
        update = choice([None, None, {"notes": self.model.make_marker("topic")}])
        transfer = Handoff(target, payload, history=FILTERS[choice([*FILTERS, "all", "all"])], update=update)
        await self.team.transfer(self.session, transfer, by="operator", **self.make_options())

    async def run_manual_loop(self):
        """A caller's own loop, which may add notes and may stop at a handoff."""
        member = self.team.agents[self.random.choice([*WORKERS, "Dispatcher", "Historian"])]
        result = await member.run(self.make_input(), self.session, **self.make_message_options())
        while result.handoff and result.handoff.target in self.team.agents and self.random.random() < 0.85:
            member = self.team.agents[result.handoff.target]
            if self.random.random() < 0.5:
                result = await member.resume(self.session)
            else:
                note = self.random.choice([self.model.make_text("note")] * 3 + [[self.model.make_text("user")]])
                result = await member.run(note, self.session, **self.make_message_options())

    async def choose_action(self):
        kinds = {request.kind for request in await self.session.pending()}
        is_unfinished = bool(self.store.batches) and self.store.batches[-1].status not in ("idle", "waiting")
        weights = {
            self.send_message: 8,
            self.run_manual_loop: 4,
            self.answer_requests: 10 * bool(kinds - {"human"}) + 10 * is_unfinished,
            self.expire_requests: 2 * bool(kinds - {"human"}) + 4 * is_unfinished,
            self.speak_as_operator: 8 * ("human" in kinds),
            self.transfer_session: 1 + 12 * ("human" in kinds),
        }
        return self.random.choices(list(weights), list(weights.values()))[0]

    async def run_random_action(self):
        """Run one action, which may be cancelled at an event, or lose its worker after a write."""
        action = await self.choose_action()
        fault = self.random.choices([None, "cancel", "crash"], [8, 1, 1.5])[0]
        write_count = len(self.store.batches)
        self.events_until_cancellation = self.random.randint(1, 8) if fault == "cancel" else 0
        self.scope = anyio.CancelScope()
        with self.scope, contextlib.suppress(GravityError):
            await action()
        if fault == "crash" and len(self.store.batches) > write_count:
            await self.crash_worker(self.random.randint(write_count + 1, len(self.store.batches)))

    async def crash_worker(self, write_count):
        store = RecordingStore()
        await load_batches(store, SESSION_ID, self.store.batches[:write_count])
        self.start_worker(store)

    async def send_scripted(self, *replies):
        self.model.script = list(replies)
        with contextlib.suppress(GravityError):
            marker = self.model.make_marker("user")
            await self.team.run(marker, self.session, on_pending="keep", limits=Limits(max_visits=3))

    def make_filtered_handoff(self, target, **arguments):
        history = self.random.choice(["none", "none", *list(FILTERS)[1:]])
        return self.model.make_handoff_call("", **{"target": target, "history": history, "returns": False} | arguments)

    async def play_detached_call(self):
        """A call's outcome arrives after a filtered handoff, and further filtered handoffs follow it."""
        marker = self.model.make_marker
        first, second, third = self.random.sample(WORKERS[1:], 3)
        gated = self.random.choice([call("refund", key=marker("key"), amount=9), call("ask_user", key=marker("key"))])
        await self.send_scripted(call("lookup", key=marker("key")), gated)
        if self.random.random() < 0.3:
            await self.send_scripted(gated)
        await self.send_scripted(self.make_filtered_handoff(first), marker("reply"))
        self.model.script = [*self.random.choice([[], [self.make_filtered_handoff(third)]]), marker("reply")]
        with contextlib.suppress(GravityError):
            await self.team.resume(self.session, await self.make_answers())
        await self.send_scripted(self.make_filtered_handoff(second), marker("reply"))
        await self.send_scripted(self.make_filtered_handoff(self.random.choice(["Triage", first])), marker("reply"))

    async def play_returning_handoffs(self):
        """Two returning handoffs in one reply, the first with another nested in it."""
        first, second, nested = self.random.sample([*WORKERS[1:], "Person"], 3)
        both = [self.make_filtered_handoff(target, returns=True) for target in (first, second)]
        await self.send_scripted(both, self.make_filtered_handoff(nested, returns=True))

    async def play_conflict_and_expiry(self):
        """Two updates that fit only one at a time, and requests that expire, in their turn or after it."""
        marker = self.model.make_marker
        updates = [call("remember", key=marker("key"), amount=6) for _ in range(2)]
        question = call("ask_user", key=marker("key"), expires_in=600)
        await self.send_scripted(updates, [call("refund_soon", key=marker("key"), amount=5), question])
        if self.random.random() < 0.5:
            await self.send_scripted(self.make_filtered_handoff("Partner"), marker("reply"))
        await self.expire_requests()

    async def play_repeated_crashes(self):
        await self.send_scripted(self.model.make_marker("reply"))
        await self.team.submit(self.model.make_marker("user"), self.session)
        for _ in range(self.random.randint(2, 5)):
            write_count = len(self.store.batches)
            await self.team.sweep()
            await self.crash_worker(write_count + 1)


async def simulate_session(seed):
    """The writes of one session, and the options of its team. The clock and the ids are seeded too."""
    simulation = Simulation(seed)
    id_generator = random.Random(f"ids {seed}")
    with (
        mock.patch("time.time", simulation.read_clock),
        mock.patch("time.time_ns", lambda: int(simulation.read_clock() * 1e9)),
        mock.patch("os.urandom", id_generator.randbytes),
        mock.patch("gravity.engine.run._generator", lambda forks: id_generator),
    ):
        if seed % 4 == 1:
            await simulation.play_detached_call()
        elif seed % 8 == 2:
            await simulation.play_returning_handoffs()
        elif seed % 16 == 6:
            await simulation.play_conflict_and_expiry()
        elif seed % 32 == 4:
            await simulation.play_repeated_crashes()
        simulation.model.script = []
        for _ in range(simulation.random.randint(1, 3) if seed % 4 == 1 else simulation.random.randint(3, 9)):
            await simulation.run_random_action()
        if not simulation.store.batches:
            await simulation.send_scripted()
    return simulation.store.batches, simulation.options

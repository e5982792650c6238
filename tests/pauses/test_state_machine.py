"""Random sequences of messages, answers and sweeps, with injected faults, and the invariants that hold in all."""

import asyncio
import re
import sys
import time
from collections import Counter
from dataclasses import dataclass
from unittest import mock

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from gravity import (
    AlreadyResolvedError,
    Answer,
    Approve,
    Deny,
    GuardError,
    MemoryStore,
    ModelError,
    SessionWaitingError,
    StoreError,
    Team,
)
from gravity.testing import CrashingStore
from tests.helpers import dump_messages, make_agent
from tests.pauses.faults import (
    Cancellation,
    DroppedConnection,
    HookError,
    HookFailure,
    LostResult,
    ToolTimeout,
    WriteFailure,
)
from tests.pauses.oracles import (
    AcceptedWork,
    check_approved_calls,
    check_effects,
    check_visibility,
    has_outcome,
    is_owed_by_worker,
)
from tests.pauses.simulation import (
    FILTERED_TRANSFERS,
    GROUPS,
    PARALLEL_TRANSFERS,
    TOOL_ACTIONS,
    Simulation,
    make_marker,
    make_plan,
)
from tests.rules import CLOSING, OPENING, check_runs

SESSION_IDS = ("x", "y")
EXPECTED_ERRORS = (StoreError, ModelError, GuardError, HookError)

session_ids = st.sampled_from(["x", "x", "y"])
# Hypothesis favours short and repetitive lists, which seldom reach a second agent, so it only chooses the seed.
plans = st.integers(0, 2**32).map(make_plan)
unknown_outcome_faults = st.sampled_from([LostResult(), ToolTimeout(), DroppedConnection()])
faults = st.one_of(
    st.none(),
    unknown_outcome_faults,
    st.builds(WriteFailure, write=st.integers(1, 6), stored=st.booleans(), fatal=st.booleans()),
    st.builds(Cancellation, checkpoint=st.integers(1, 30), native=st.booleans()),
    st.builds(HookFailure, st.sampled_from(["instructions", "guard", "deps"])),
)


@dataclass(frozen=True)
class Message:
    session_id: str
    text: str
    on_pending: str


class SessionMachine(RuleBasedStateMachine):
    """Each rule is one call on the team, with a `plan` for the model's replies and a `fault` to inject."""

    def __init__(self, store, runner, coverage):
        super().__init__()
        self.store = store
        self.runner = runner
        self.coverage = coverage
        self.simulation = Simulation(store)
        self.journals = {session_id: [] for session_id in SESSION_IDS}
        self.inbox = []
        self.known_requests = {}
        self.sent_messages = []
        self.acknowledged_messages = set()
        self.approval_counts = Counter()
        self.accepted_work = []
        self.results = []
        self.clock_offset = 0
        get_real_time = time.time
        self.clock = mock.patch("time.time", lambda: get_real_time() + self.clock_offset)
        self.clock.start()

    def call_team(self, make_call, plan=(), fault=None):
        """Await `make_call(team)`, and return whether it returned normally, which acknowledges its input."""
        team = self.simulation.start_step(plan, fault)
        worker_store = self.simulation.store
        try:
            cancelled = self.runner.run(worker_store.canceller.run(make_call(team)))
        except EXPECTED_ERRORS as error:
            assert not isinstance(error, StoreError) or isinstance(fault, WriteFailure | LostResult)
            return False
        finally:
            self.runner.run(self.read_store())
        return not cancelled and not worker_store.dead

    def call_session(self, session_id, make_call, plan, fault, *, submits=False):
        """Like `call_team`, and record the work that the call leaves to a worker."""

        async def call_and_record(team):
            result = await make_call(team)
            if self.journals[session_id] and not submits:
                self.results.append(result)

        start = len(self.journals[session_id])
        acknowledged = self.call_team(call_and_record, plan, fault)
        crashed = self.simulation.store.dead
        if crashed or (submits and acknowledged):
            for event in self.journals[session_id][start:]:
                if event.type == "user_message" or (event.type == "request_resolved" and event.outcome == "approved"):
                    self.accepted_work.append(AcceptedWork(session_id, event.seq, submitted=not crashed))
        elif not acknowledged and not submits:
            # This caller took over any crashed turn, and knows that the turn did not finish.
            self.accepted_work = [
                work for work in self.accepted_work if work.submitted or work.session_id != session_id
            ]
        return acknowledged

    async def read_store(self):
        for session_id, events in self.journals.items():
            if await self.store.read_commands(session_id):  # an answer was stored, and its caller failed right after
                await Team([make_agent("A")], store=self.store).submit(session=session_id)
            events += await self.store.session(session_id).events(after=len(events))
        self.inbox = await self.store.pending()
        self.known_requests |= {request.id: request for request in self.inbox}

    def deliver_message(self, message, method, plan, fault):
        def make_call(team):
            options = {"message_id": message.text, "on_pending": message.on_pending}
            return getattr(team, method)(message.text, message.session_id, **options)

        length_before = len(self.journals[message.session_id])
        try:
            if self.call_session(message.session_id, make_call, plan, fault, submits=method == "submit"):
                self.acknowledged_messages.add(message)
        except SessionWaitingError:
            assert message.on_pending == "raise"
            assert len(self.journals[message.session_id]) == length_before

    @initialize(
        first_replies=st.sampled_from([[], [["peer"]], [["Worker"]]]),
        parallel_actions=st.lists(st.sampled_from(TOOL_ACTIONS), max_size=2),
    )
    def open_first_request(self, first_replies, parallel_actions):
        self.send_message("x", "raise", "run", [*first_replies, ["pay", *parallel_actions]], None)

    @rule(
        session_id=session_ids,
        on_pending=st.sampled_from(["keep", "cancel", "raise"]),
        method=st.sampled_from(["run", "run", "submit"]),
        plan=plans,
        fault=faults,
        forbidden=st.sampled_from([False, False, False, True]),
    )
    def send_message(self, session_id, on_pending, method, plan, fault, forbidden=False):
        text = make_marker("message", next(self.simulation.numbers))
        message = Message(session_id, f"{text} forbidden" if forbidden else text, on_pending)
        self.sent_messages.append(message)
        self.deliver_message(message, method, plan, fault)

    @rule(age=st.integers(1, 3), method=st.sampled_from(["run", "submit"]), plan=plans, fault=faults)
    def resend_message(self, age, method, plan, fault):
        self.deliver_message(self.sent_messages[-age:][0], method, plan, fault)

    @precondition(lambda self: self.known_requests)
    @rule(
        age=st.integers(1, 3),
        denies=st.sampled_from([False, False, True]),
        submits=st.booleans(),
        plan=plans,
        fault=faults,
    )
    def answer_request(self, age, denies, submits, plan, fault):
        request = list(self.known_requests.values())[-age:][0]
        number = int(request.args["number"])
        answer = Approve()
        if denies:
            answer = Deny(make_marker("denial", number))
        elif request.kind == "ask":
            answer = Answer(make_marker("answer", number))

        def make_call(team):
            if submits:
                return team.submit(session=request.session_id, answers={request.id: answer})
            return team.resolve(request.id, answer)

        was_open = request in self.inbox and time.time() < request.expires_at
        length_before = len(self.journals[request.session_id])
        try:
            acknowledged = self.call_session(request.session_id, make_call, plan, fault, submits=submits)
        except AlreadyResolvedError:
            assert not was_open
            assert len(self.journals[request.session_id]) == length_before
            return
        is_closed = request not in self.inbox
        assert not acknowledged or (was_open and is_closed)
        if was_open and is_closed and answer == Approve():
            self.approval_counts[number] += 1

    @rule(session_id=session_ids, plan=plans, fault=faults)
    def resume_session(self, session_id, plan, fault):
        self.call_session(session_id, lambda team: team.resume(session_id), plan, fault)

    @rule(plan=plans, fault=faults, delay=st.sampled_from([0, 0, 70, 140]))
    def sweep_sessions(self, plan, fault, delay):
        self.clock_offset += delay
        acknowledged = self.call_team(Team.sweep, plan, fault)
        if acknowledged and not isinstance(fault, HookFailure | WriteFailure):
            assert all(request.expires_at > time.time() for request in self.inbox)

    # The next rules are sequences of those above that random choice seldom produces.

    @precondition(lambda self: self.known_requests)
    @rule(first_fault=unknown_outcome_faults, plan=plans, fault=faults)
    def approve_with_unknown_outcome_and_resume(self, first_fault, plan, fault):
        self.answer_request(1, False, False, [], first_fault)
        self.resume_session("x", plan, fault)

    @rule(tool_name=st.sampled_from(["email", "sync"]), first_fault=unknown_outcome_faults, plan=plans, fault=faults)
    def call_with_unknown_outcome_and_resume(self, tool_name, first_fault, plan, fault):
        self.send_message("x", "keep", "run", [[tool_name]], first_fault)
        self.resume_session("x", plan, fault)

    @rule(
        transfers=st.lists(st.sampled_from(PARALLEL_TRANSFERS), min_size=2, max_size=3),
        on_pending=st.sampled_from(["keep", "cancel"]),
        seed=st.integers(0, 2**32),
        plan=plans,
        fault=faults,
    )
    def open_branches(self, transfers, on_pending, seed, plan, fault):
        self.simulation.seed_interleavings(seed)
        self.send_message("x", on_pending, "run", [transfers, ["pay"], ["email", "Auditor"], *plan], fault)

    @precondition(lambda self: self.inbox)
    @rule(plan=plans, fault=faults)
    def repeat_call_of_kept_request(self, plan, fault):
        self.send_message(self.inbox[0].session_id, "keep", "run", [["pay again"], *plan], fault)

    @rule(session_id=session_ids, plan=plans, fault=faults)
    def submit_and_sweep(self, session_id, plan, fault):
        self.send_message(session_id, "keep", "submit", [], None)
        self.sweep_sessions(plan, fault, 0)

    @precondition(lambda self: self.inbox)
    @rule(transfer=st.sampled_from(FILTERED_TRANSFERS), denies=st.booleans(), plan=plans, fault=faults)
    def keep_request_across_filtered_handoff(self, transfer, denies, plan, fault):
        self.send_message(self.inbox[-1].session_id, "keep", "run", [[transfer]], None)
        self.answer_request(1, denies, False, plan, fault)

    @precondition(lambda self: self.inbox)
    @rule(method=st.sampled_from(["run", "submit"]), submits=st.booleans(), plan=plans, fault=faults)
    def send_forbidden_message_and_approve(self, method, submits, plan, fault):
        session_id = self.inbox[-1].session_id
        self.send_message(session_id, "keep", method, [], None, forbidden=True)
        self.answer_request(1, False, submits, plan, fault)
        self.resume_session(session_id, [], None)

    @invariant()
    def check_no_effect_is_repeated(self):
        check_effects(self.simulation.effects, self.journals, self.simulation.repeat_counts, self.approval_counts)

    @invariant()
    def check_accepted_work_has_outcome_or_is_owed(self):
        statuses = {info.id: info.status for info in self.runner.run(self.store.sessions())}
        unfinished_work = []
        for work in self.accepted_work:
            events = self.journals[work.session_id]
            status = statuses[work.session_id]
            if not has_outcome(work, events, status):
                assert is_owed_by_worker(events, status), f"{work} has no outcome, and the session is {status!r}"
                unfinished_work.append(work)
        self.accepted_work = unfinished_work
        for events in self.journals.values():
            check_approved_calls(events)
        for result in self.results:
            assert result.status != "completed" or result.output is not None, f"completed without output: {result}"

    @invariant()
    def check_filtered_text_stays_hidden(self):
        check_visibility(self.simulation.requests, self.simulation.origins, self.journals)

    @invariant()
    def check_model_requests_are_valid(self):
        assert self.simulation.request_errors == []

    @invariant()
    def check_inbox_matches_sessions(self):
        pending = [request for id in SESSION_IDS for request in self.runner.run(self.store.session(id).pending())]
        assert self.inbox == sorted(pending, key=lambda request: request.id)

    @invariant()
    def check_journals_are_well_formed(self):
        for session_id, events in self.journals.items():
            for branch_id in {event.branch for event in events}:
                types = [event.type for event in events if event.branch == branch_id]
                brackets = "".join("(" if each in OPENING else ")" for each in types if each in OPENING | CLOSING)
                assert re.fullmatch(r"(\(\))*\(?", brackets)
            texts = [event.content for event in events if event.type == "user_message"]
            resolved_ids = [event.request_id for event in events if event.type == "request_resolved"]
            assert len(set(texts)) == len(texts)
            assert len(set(resolved_ids)) == len(resolved_ids)
            assert {each.text for each in self.acknowledged_messages if each.session_id == session_id} <= set(texts)

    @invariant()
    def check_cached_state_matches_replay(self):
        team = self.simulation.start_step()

        async def read_session(session):
            view = await team.view(session)
            return await session.messages(), await session.state(), await session.pending(), view.messages

        # A new store object has an empty cache, so it replays the journal.
        uncached_store = CrashingStore(self.store)
        for session_id in SESSION_IDS:
            cached = self.runner.run(read_session(team.store.session(session_id)))
            assert cached == self.runner.run(read_session(uncached_store.session(session_id)))

    def check_workers_finish_accepted_work(self):
        """Without further faults, `prune` keeps all accepted work, and sweeps alone give it its outcome."""
        self.runner.run(self.store.prune(idle=0))
        assert {work.session_id for work in self.accepted_work} <= set(self.runner.run(self.store.sessions()))
        for _ in range(3):
            self.check_accepted_work_has_outcome_or_is_owed()
            if not self.accepted_work:
                return
            self.clock_offset += 600
            self.call_team(Team.sweep)
        raise AssertionError(f"sweeps did not finish {self.accepted_work}")

    async def check_session_finishes(self, session_id):
        """Without further faults, `resume` ends the turn, and the active agent sees each message once."""
        team = self.simulation.start_step()
        # Each call ends at the first refused message that is still unread.
        for _ in self.sent_messages:
            try:
                await team.resume(session_id)
                break
            except GuardError:
                continue
        result = await team.resume(session_id)
        if result.pending:
            result = await team.resume(session_id, {request.id: Deny() for request in result.pending})
        await self.read_store()
        events = self.journals[session_id]
        refused_seqs = {event.message for event in events if event.type == "input_refused"}
        assert result.pending == []
        assert result.status == "completed" or (result.status == "failed" and refused_seqs)
        check_runs(events)
        view = dump_messages(await team.view(session_id))
        is_filtered = any(GROUPS[event.target] != "internal" for event in events if event.type == "handoff_started")
        for event in events:
            if event.type == "user_message":
                expected_count = 0 if event.seq in refused_seqs else 1
                assert view.count(event.content) in (expected_count, 0 if is_filtered else expected_count)
            self.coverage[getattr(event, "status", None) or getattr(event, "outcome", event.type)] += 1

    def teardown(self):
        try:
            if sys.exception() is None:
                owed_session_ids = {work.session_id for work in self.accepted_work}
                for session_id in self.runner.run(self.store.sessions()):
                    if session_id not in owed_session_ids:
                        self.runner.run(self.check_session_finishes(session_id))
                self.check_workers_finish_accepted_work()
                for session_id in sorted(owed_session_ids):
                    self.runner.run(self.check_session_finishes(session_id))
                self.check_no_effect_is_repeated()
                self.check_filtered_text_stays_hidden()
                self.check_model_requests_are_valid()
                self.coverage.update(GROUPS[request.agent] for request in self.simulation.requests)
        finally:
            self.clock.stop()
            for session_id in SESSION_IDS:
                self.runner.run(self.store.session(session_id).delete())


def test_random_operations_with_faults(store, caplog):
    in_memory = isinstance(store, MemoryStore)
    coverage = Counter()
    options = settings(
        max_examples=100 if in_memory else 8,
        stateful_step_count=15,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking a failure takes minutes
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    with asyncio.Runner() as runner:
        run_state_machine_as_test(lambda: SessionMachine(store, runner, coverage), settings=options)
    # A sweep logs its failures, which must all be injected ones.
    assert all(isinstance(entry.exc_info[1], EXPECTED_ERRORS) for entry in caplog.records if entry.exc_info)
    if in_memory:
        outcomes = ["approved", "denied", "answered", "expired", "cancelled", "unknown"]
        event_types = ["run_cancelled", "run_failed", "request_joined", "input_refused", "parallel_joined"]
        assert all(coverage[name] for name in [*outcomes, *event_types, "partner", "reviewer", "auditor"]), coverage

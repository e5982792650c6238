"""The team of the state-machine test. It records every side effect, and every request that a model receives.

Each text carries a unique marker, `kind#number#`, so a request shows which texts reached which agent.
"""

import json
import random
import re
from collections import Counter
from dataclasses import dataclass
from itertools import count

import anyio

from gravity import (
    Agent,
    Ask,
    Context,
    Limits,
    ModelError,
    OutcomeUnknownError,
    Team,
    ToolCall,
    handoff,
    history,
    tool,
)
from gravity.testing import FunctionModel
from tests.helpers import call_transfer, dump_messages, reject_forbidden
from tests.pauses.faults import DroppedConnection, FaultyStore, HookError, HookFailure, ToolTimeout
from tests.rules import check_request

GROUPS = {
    "A": "internal",
    "B": "internal",
    "Worker": "internal",
    "Analyst": "internal",
    "Auditor": "auditor",
    "Partner": "partner",
    "Subcontractor": "partner",
    "Consultant": "consultant",
    "Reviewer": "reviewer",
}
"""Each agent's group. Every handoff that enters a group other than "internal" has a filter."""
PEERS = {"A": "B", "B": "A", "Partner": "Subcontractor", "Subcontractor": "A", "Reviewer": "A"}
"""The target of each agent's unfiltered handoff."""
TOOL_ACTIONS = ["pay", "pay again", "email", "sync", "ask"]
UNFILTERED_TRANSFERS = ["peer", "Worker"]
FILTERED_TRANSFERS = ["Partner", "Reviewer", "Partner with reason", "Reviewer with reason", "Consultant"]
PARALLEL_TRANSFERS = ["Analyst", "Auditor"]
MARKER = re.compile(r"(message|text|reason|arguments|result|error|question|answer|denial)#(\d+)#")
LIMITS = Limits(max_visits=100, max_depth=100, max_turns=1000, wait=0)
MAX_INSISTENCE = 2
"""How many times, in one step, the model repeats a call whose result it has not seen."""


@dataclass(frozen=True)
class Effect:
    """One execution of call `number`. `journal_length` is the number of events stored by then."""

    session_id: str
    tool: str
    number: int
    idempotency_key: str
    journal_length: int


@dataclass(frozen=True)
class Origin:
    """The agent that made a call or wrote a text. `tool` is None for a text."""

    session_id: str
    agent: str
    tool: str | None


@dataclass(frozen=True)
class ReceivedRequest:
    session_id: str
    agent: str
    text: str


def make_marker(kind, number):
    return f"{kind}#{number}#"


def find_markers(text):
    """Return the (kind, number) pairs of the markers in `text`, in order."""
    return [(kind, int(number)) for kind, number in MARKER.findall(text)]


def spell_arguments(number, spelling):
    """Return one of several JSON texts that all validate to the same arguments."""
    note = make_marker("arguments", number)
    spellings = [
        {"number": number, "note": note},
        {"number": float(number), "note": note},
        {"note": note, "number": number, "currency": "EUR"},
        {"number": str(number), "note": note},
    ]
    return json.dumps(spellings[spelling % len(spellings)], indent=spelling % 2 or None)


def make_plan(seed):
    """Return the model's next replies. Each is a list of actions, the name of an error, or None for a text."""
    generator = random.Random(seed)
    actions = (TOOL_ACTIONS + UNFILTERED_TRANSFERS) * 3 + FILTERED_TRANSFERS + PARALLEL_TRANSFERS
    plan = []
    for _ in range(generator.randint(0, 3)):
        calls = generator.choices(actions, k=generator.randint(1, 3))
        plan += generator.choices([calls, None, "retryable error", "permanent error"], weights=[12, 1, 2, 1])
    return plan


class Simulation:
    def __init__(self, store):
        self.store = FaultyStore(store)
        self.numbers = count(1)
        self.spellings = count()
        self.origins = {}
        self.repeat_counts = Counter()
        self.effects = []
        self.requests = []
        self.request_errors = []
        self.plan = []
        self.remaining_repeats = 0
        self.scheduling = random.Random(0)
        self.teams = {hangs: self._build_team(hangs) for hangs in (False, True)}

    def start_step(self, plan=(), fault=None):
        """Return a team that suffers `fault`, and whose model replies with the items of `plan` and then with text."""
        self.store.set_fault(fault)
        self.plan = list(plan)
        self.remaining_repeats = MAX_INSISTENCE
        return self.teams[fault == ToolTimeout()]

    def seed_interleavings(self, seed):
        self.scheduling.seed(seed)

    async def _yield_control(self):
        """Let other branches overtake this one, by a number of steps that the seed chooses."""
        for _ in range(self.scheduling.choice([0, 0, 2, 9])):
            await anyio.lowlevel.checkpoint()
        await self.store.checkpoint()

    def _build_team(self, hangs):
        tools = [
            self._build_tool("pay", hangs, needs_approval=True, expires_in=100),
            self._build_tool("email", hangs),
            self._build_tool("sync", hangs, idempotent=True),
            self._build_tool("ask", hangs),
        ]
        internal_handoffs = [
            handoff("Worker", returns=True),
            handoff("Consultant", returns=True, history=history.none),
            handoff("Analyst", parallel=True),
            handoff("Auditor", parallel=True, history=history.none),
            handoff("Partner", history=history.none),
            handoff("Reviewer", history=history.without_tools),
        ]
        agents = []
        for name in GROUPS:
            handoffs = [PEERS[name]] if name in PEERS else []
            if name in ("A", "B"):
                handoffs += internal_handoffs
            elif name == "Analyst":
                handoffs.append(handoff("Auditor", parallel=True, history=history.none))
            hooks = {"instructions": self._get_instructions, "guards": [self._check_input]}
            agents.append(Agent(name, tools=tools, handoffs=handoffs, **hooks))
        return Team(agents, model=FunctionModel(self._reply), store=self.store, deps=self._get_deps, limits=LIMITS)

    def _build_tool(self, name, hangs, **options):
        async def perform_effect(ctx: Context, number: int, note: str, currency: str = "EUR"):
            if not hangs:  # otherwise the timeout would race with the effect
                await self._yield_control()
            journal_length = self.store.journal_lengths[ctx.session_id]
            self.effects.append(Effect(ctx.session_id, name, number, ctx.idempotency_key, journal_length))
            ctx.update(**{name: number})
            if hangs:
                await anyio.sleep_forever()
            await self.store.checkpoint()
            if self.store.fault == DroppedConnection():
                raise OutcomeUnknownError(f"The connection dropped: {make_marker('error', number)}")
            if name == "ask":
                return Ask(make_marker("question", number), schema=str, expires_in=200)
            return make_marker("result", number)

        return tool(perform_effect, name=name, timeout=0.001 if hangs else 300, **options)

    def _inject_hook_failure(self, hook):
        if self.store.fault == HookFailure(hook):
            raise HookError(hook)

    def _get_instructions(self, ctx):
        self._inject_hook_failure("instructions")
        return ctx.session_id

    def _check_input(self, ctx):
        self._inject_hook_failure("guard")
        reject_forbidden(ctx)

    def _get_deps(self, session_id):
        self._inject_hook_failure("deps")

    async def _reply(self, model_request):
        try:
            check_request(model_request)
        except AssertionError as error:  # a cancellation or a sweep must not hide it
            self.request_errors.append(error)
        session_id = model_request.messages[0]["content"]
        request = ReceivedRequest(session_id, model_request.agent, dump_messages(model_request))
        self.requests.append(request)
        await self._yield_control()
        if repeated_call := self._insist(request):
            return repeated_call
        match self.plan.pop(0) if self.plan else None:
            case None:
                return make_marker("text", self._register(request, None))
            case "retryable error":
                raise ModelError("Rate limited.", status=429, retryable=True)
            case "permanent error":
                raise ModelError("Unauthorized.", status=401)
            case actions:
                return [self._make_call(action, request) for action in actions]

    def _insist(self, request):
        """Repeat the newest ungated call that `request` shows without its result."""
        markers = find_markers(request.text)
        for kind, number in reversed(markers):
            is_ungated_call = kind == "arguments" and self.origins[number].tool in ("email", "sync")
            if is_ungated_call and ("result", number) not in markers and self._is_own_call(number, request):
                if self.remaining_repeats == 0:
                    return None
                self.remaining_repeats -= 1
                return self._repeat_call(number)
        return None

    def _make_call(self, action, request):
        is_offered = action in TOOL_ACTIONS or (request.agent, action) == ("Analyst", "Auditor")
        if not is_offered and request.agent not in ("A", "B"):
            action = "peer" if request.agent in PEERS else "email"  # this agent has no such handoff
        match action:
            case "pay" | "email" | "sync" | "ask":
                return ToolCall(action, spell_arguments(self._register(request, action), 0))
            case "pay again":
                payments = [number for number, origin in self.origins.items() if origin.tool == "pay"]
                own_payments = [number for number in payments if self._is_own_call(number, request)]
                return self._repeat_call(own_payments[-1]) if own_payments else self._make_call("pay", request)
            case "peer":
                reason = make_marker("text", self._register(request, None))
                return call_transfer(PEERS[request.agent], reason=reason)
            case "Partner with reason" | "Reviewer with reason":
                reason = make_marker("reason", self._register(request, "transfer"))
                return call_transfer(action.split()[0], reason=reason)
            case target:
                return call_transfer(target)

    def _register(self, request, tool_name):
        """Return a new number for a call or a text in the reply to `request`."""
        number = next(self.numbers)
        self.origins[number] = Origin(request.session_id, request.agent, tool_name)
        return number

    def _is_own_call(self, number, request):
        origin = self.origins[number]
        return origin.session_id == request.session_id and GROUPS[origin.agent] == GROUPS[request.agent]

    def _repeat_call(self, number):
        self.repeat_counts[number] += 1
        return ToolCall(self.origins[number].tool, spell_arguments(number, next(self.spellings)))

"""The conversation that every framework runs, and its scripted model. Imported in every peer's environment."""

import itertools
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

QUESTION = "I was charged twice for my order."
CUSTOMER = "Customer 7 is on the gold plan."
INVOICE = "Invoice 42 was paid twice."
ANSWER = "Your refund is on its way. " * 37 + "."
CHUNK_COUNT = 200
API_KEY = "loopback-key"
HISTORY = [
    {"role": ("user", "assistant")[index % 2], "content": f"Earlier message {index}. " + "Some words of ours. " * 9}
    for index in range(1000)
]
PROVIDER_MODELS = {
    "openai": "gpt-6.1-terra",
    "anthropic": "claude-sonnet-5-6",
    "gemini": "gemini-3.8-flash",
    "deepseek": "deepseek-flash",
}

_id_counter = itertools.count()


async def find_customer(number: int) -> str:
    """Look up a customer."""
    return CUSTOMER


async def find_invoice(number: int) -> str:
    """Look up an invoice."""
    return INVOICE


class AgentSpec(NamedTuple):
    """An agent's name, its tools and the name of its handoff target."""

    name: str
    tools: tuple[Callable, ...]
    target: str | None

    @property
    def instructions(self) -> str:
        return f"You work at the {self.name} desk. Help the customer."


PAIR = (AgentSpec("triage", (find_customer,), "billing"), AgentSpec("billing", (find_invoice,), None))
CHAIN = (*(AgentSpec(f"desk{index}", (), f"desk{index + 1}") for index in range(8)), AgentSpec("desk8", (), None))
BRANCH_SPEC = CHAIN[-1]
AGENT_SPECS = {spec.name: spec for spec in PAIR + CHAIN}


class Call(NamedTuple):
    """A tool call of the scripted model."""

    name: str
    args: dict
    id: str

    @property
    def arguments(self) -> str:
        return json.dumps(self.args)

    def to_chat_completions(self) -> dict:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


type Step = Call | str
type RunConversation = Callable[[], Awaitable[str]]


def generate_id() -> str:
    return f"id_{next(_id_counter)}"


def choose_step(spec: AgentSpec, last_message: str, handoff_tool: str) -> Step:
    """Return the model's next step. `handoff_tool` is the name, or the prefix, of the framework's handoff tool.

    `ANSWER` is returned only after both tools' results, so asserting it asserts the whole conversation.
    """
    if "Handing off to" in last_message:  # Strands calls the sender's model once more after its handoff tool.
        return "Done."
    if ANSWER in last_message:  # Agno returns the answer to the sender after an approval.
        return ANSWER
    expected_result = CUSTOMER if spec.target else INVOICE
    if spec.tools and expected_result not in last_message:
        return Call(spec.tools[0].__name__, {"number": 7}, generate_id())
    if spec.target is None:
        return ANSWER
    if handoff_tool == "handoff_to_agent":
        return Call(handoff_tool, {"agent_name": spec.target, "message": QUESTION}, generate_id())
    if handoff_tool == "delegate_task_to_member":
        return Call(handoff_tool, {"member_id": spec.target, "task": QUESTION}, generate_id())
    return Call(handoff_tool + spec.target, {}, generate_id())


@dataclass
class Scenario:
    """What an adapter builds.

    Attributes:
        chain: Whether the agents are `CHAIN` instead of `PAIR`.
        branch_count: If positive, the conversation is this many parallel branches of one model call each.
        base_url: The model server. Without one, the model is `get_step`, in the same process.
        provider: A key of `PROVIDER_MODELS`. Without one, the framework's generic chat-completions client is used.
        history: Whether `HISTORY` precedes the question.
        database: A SQLite file in which each conversation is stored.
        approval: Whether `find_invoice` waits for approval.
        on_step: Awaited with each step of the in-process model.
    """

    chain: bool = False
    branch_count: int = 0
    base_url: str | None = None
    provider: str | None = None
    litellm: bool = False
    stream: bool = False
    history: bool = False
    database: str | None = None
    approval: bool = False
    on_step: Callable[[Step], Awaitable[None]] | None = None

    @property
    def specs(self) -> tuple[AgentSpec, ...]:
        return CHAIN if self.chain else PAIR

    def get_history(self) -> list[dict]:
        return HISTORY if self.history else []

    def build_messages(self) -> list[dict]:
        """Return the input as new chat-completions messages."""
        return [*map(dict, self.get_history()), {"role": "user", "content": QUESTION}]

    def get_model_name(self, spec: AgentSpec) -> str:
        """The server reads the agent from the name's end. Frameworks choose their defaults by its start."""
        if self.provider:
            return f"{PROVIDER_MODELS[self.provider]}-{spec.name}"
        return spec.name

    def needs_approval(self, tool: Callable) -> bool:
        return self.approval and tool is find_invoice

    async def get_step(self, spec: AgentSpec, last_message: str, handoff_tool: str = "transfer_to_") -> Step:
        step = choose_step(spec, last_message, handoff_tool)
        if self.on_step:
            await self.on_step(step)
        return step

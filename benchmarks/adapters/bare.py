"""The lower bound: a loop over chat-completions dicts, with no validation, events, limits or recovery."""

import asyncio
import json
lazy import sqlite3

lazy import aiohttp
lazy import litellm

from benchmarks.conversation import (
    AGENT_SPECS,
    ANSWER,
    API_KEY,
    BRANCH_SPEC,
    QUESTION,
    AgentSpec,
    Call,
    RunConversation,
    Scenario,
    generate_id,
)

_PARAMETERS = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
_MAX_MODEL_CALLS = 50


class KeyValueStore:
    """Durable storage in SQLite, for frameworks that have none of their own."""

    def __init__(self, path: str) -> None:
        self._connection = sqlite3.connect(path, isolation_level=None)
        self._connection.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE entries (key TEXT PRIMARY KEY, value)"
        )

    def put_value(self, key: str, value: str | bytes) -> None:
        self._connection.execute("INSERT OR REPLACE INTO entries VALUES (?, ?)", (key, value))

    def get_value(self, key: str) -> str | bytes:
        return self._connection.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()[0]


def build_tool_schemas(spec: AgentSpec) -> list[dict]:
    functions = [{"name": tool.__name__, "description": tool.__doc__, "parameters": _PARAMETERS} for tool in spec.tools]
    if spec.target:
        functions.append({"name": f"transfer_to_{spec.target}", "parameters": {"type": "object", "properties": {}}})
    return [{"type": "function", "function": function} for function in functions]


def build_scripted_client(scenario: Scenario):
    async def call_model(**body):
        step = await scenario.get_step(AGENT_SPECS[body["model"]], body["messages"][-1]["content"])
        if isinstance(step, Call):
            return "", [step.to_chat_completions()]
        return step, None

    return call_model


def build_http_client(scenario: Scenario):
    client = aiohttp.ClientSession()

    async def call_model(**body):
        async with client.post(f"{scenario.base_url}/chat/completions", json=body, raise_for_status=True) as response:
            if not scenario.stream:
                message = (await response.json())["choices"][0]["message"]
                return message["content"], message.get("tool_calls")
            chunks = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]
        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
        return "".join(delta.get("content", "") for delta in deltas), deltas[0].get("tool_calls")

    return call_model


def build_litellm_client(scenario: Scenario):
    async def call_model(model, **body):
        response = await litellm.acompletion(f"openai/{model}", api_base=scenario.base_url, api_key=API_KEY, **body)
        if scenario.stream:
            parts = [chunk.choices[0].delta async for chunk in response]
        else:
            parts = [response.choices[0].message]
        return "".join(part.content or "" for part in parts), [call.model_dump() for call in parts[0].tool_calls or ()]

    return call_model


def build_client(scenario: Scenario):
    """Return an async function from a request's fields to the reply's text and tool calls."""
    if scenario.litellm:
        return build_litellm_client(scenario)
    if scenario.base_url:
        return build_http_client(scenario)
    return build_scripted_client(scenario)


async def build_conversation(scenario: Scenario) -> RunConversation:
    call_model = build_client(scenario)
    tool_schemas = {spec.name: build_tool_schemas(spec) for spec in scenario.specs}
    store = KeyValueStore(scenario.database) if scenario.database else None

    async def run_conversation() -> str:
        spec = scenario.specs[0]
        messages = scenario.build_messages()
        for _ in range(_MAX_MODEL_CALLS):
            system = {"role": "system", "content": spec.instructions}
            text, calls = await call_model(
                model=spec.name, messages=[system, *messages], tools=tool_schemas[spec.name], stream=scenario.stream
            )
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            for call in calls or ():
                if call["function"]["name"].startswith("transfer_to_"):
                    spec = AGENT_SPECS[spec.target]
                    result = "Transferred."
                else:
                    result = await spec.tools[0](**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            if store:
                store.put_value(generate_id(), json.dumps(messages[-2:]))
            if not calls:
                break
        return text

    return run_conversation


async def build_parallel_branches(scenario: Scenario) -> RunConversation:
    async def run_conversation() -> str:
        answers = await asyncio.gather(
            *(scenario.get_step(BRANCH_SPEC, QUESTION) for _ in range(scenario.branch_count))
        )
        assert answers == [ANSWER] * scenario.branch_count
        return ANSWER

    return run_conversation

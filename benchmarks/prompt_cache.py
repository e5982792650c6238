"""The share of input that repeats a cacheable prefix, over a conversation of ten turns with two handoffs.

The share is computed from the requests that the loopback server receives. It does not depend on the machine.
"""

import argparse
import asyncio
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from unittest.mock import patch

from aiohttp.test_utils import TestServer

from benchmarks import report
from benchmarks.adapters.gravity import build_provider_variables, format_plain_name
from benchmarks.conversation import ANSWER, PROVIDER_MODELS, Call, Step, find_invoice, generate_id
from benchmarks.environment import OFFLINE_VARIABLES
from benchmarks.protocols import Messages, Protocol
from benchmarks.server import ModelServer
from gravity import Agent, Team

TURN_COUNT = 10
_HANDOFFS_BY_TURN = {3: "billing", 7: "shipping"}
_POLICY = "Follow the shop's policy, and confirm each figure with a tool before you quote it. " * 72
_MIN_PREFIX_SIZE = 4096
"""Bytes. Providers cache no prefix under about 1,024 tokens."""


@dataclass(frozen=True)
class Block:
    """One unit of a prompt: the tools, the system prompt, or a message."""

    content: str
    ends_cache_entry: bool


@dataclass
class CacheUse:
    request_count: int = 0
    input_size: int = 0
    repeated_size: int = 0


def _remove_cache_markers(value: object) -> object:
    if isinstance(value, dict):
        return {key: _remove_cache_markers(item) for key, item in value.items() if key != "cache_control"}
    if isinstance(value, list):
        return [_remove_cache_markers(item) for item in value]
    return value


def list_blocks(request: Protocol) -> list[Block]:
    """Return the prompt in the order in which providers cache it: tools, system prompt, messages.

    Messages caches only up to a `cache_control` marker. The other protocols cache every prefix automatically.
    """
    values = [request.body.get("tools"), request.body.get(request.system_key), *request.messages]
    blocks = []
    for value in filter(None, values):
        content = _remove_cache_markers(value)
        has_marker = content != value or (value is values[-1] and "cache_control" in request.body)
        blocks.append(Block(json.dumps(content), has_marker or not isinstance(request, Messages)))
    return blocks


def compute_cache_use(requests: list[Protocol]) -> CacheUse:
    """Add up, for each request, its longest prefix that an earlier request made cacheable."""
    cache_use = CacheUse(request_count=len(requests))
    cached_prefixes: set[str] = set()
    for request in requests:
        blocks = list_blocks(request)
        prefixes = list(itertools.accumulate(block.content for block in blocks))
        cache_use.input_size += len(prefixes[-1])
        cache_use.repeated_size += max(map(len, cached_prefixes.intersection(prefixes)), default=0)
        for block, prefix in zip(blocks, prefixes, strict=True):
            if block.ends_cache_entry and len(prefix) >= _MIN_PREFIX_SIZE:
                cached_prefixes.add(prefix)
    return cache_use


def _generate_steps() -> Iterator[Step]:
    for turn_index in range(TURN_COUNT):
        if turn_index in _HANDOFFS_BY_TURN:
            yield Call(f"transfer_to_{_HANDOFFS_BY_TURN[turn_index]}", {}, generate_id())
        yield Call("find_invoice", {"number": turn_index}, generate_id())
        yield ANSWER


def _build_team(model: str) -> Team:
    agents = [
        Agent(name, instructions=f"You work in {name}. {_POLICY}", tools=[find_invoice], handoffs=targets)
        for name, targets in {"triage": ["billing"], "billing": ["shipping"], "shipping": []}.items()
    ]
    return Team(agents, model=model)


async def record_requests(provider: str) -> list[Protocol]:
    """Run the conversation with the provider's plain model name, and return what the server received."""
    requests = []
    steps = _generate_steps()

    def record_request(request: Protocol) -> Step:
        requests.append(request)
        return next(steps)

    async with TestServer(ModelServer(record_request).create_app(), host="127.0.0.1") as server:
        variables = OFFLINE_VARIABLES | build_provider_variables(str(server.make_url("/default")))
        with patch.dict(os.environ, variables):
            team = _build_team(format_plain_name(provider, PROVIDER_MODELS[provider]))
            for turn_index in range(TURN_COUNT):
                result = await team.run(f"What happened to invoice {turn_index}?", "customer")
                assert result.output == ANSWER, result
    assert result.last_agent.name == "shipping", result
    return requests


def build_sections() -> dict[str, str]:
    rows = []
    for provider in PROVIDER_MODELS:
        cache_use = compute_cache_use(asyncio.run(record_requests(provider)))
        input_size = report.format_number(cache_use.input_size / 1000, "kB")
        share = cache_use.repeated_size / cache_use.input_size
        rows.append([f"{provider}/", str(cache_use.request_count), input_size, f"{share:.1%}"])
    return {"prompt-cache": report.format_table(["Model", "Requests", "Input", "Repeats a cacheable prefix"], rows)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prompt_cache", description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the figures in docs/")
    arguments = parser.parse_args()
    report.publish_sections(build_sections(), arguments.write)


if __name__ == "__main__":
    main()

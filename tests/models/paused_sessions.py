"""Sessions that version 0.1 paused in the middle of a chain of calls, each with one provider's reasoning.

`data/paused-format-1.db` is never rewritten. Version 0.1 wrote it through litellm, by running this module.
"""

import asyncio
import os
from pathlib import Path

from gravity import Agent, SQLiteStore, Team, tool
from tests.models.providers import LOOKUPS, Anthropic, DeepSeek, Gemini, Responses, find_order

DATABASE = Path(__file__).parent / "data" / "paused-format-1.db"
VARIABLES = {
    Anthropic: ("ANTHROPIC_API_KEY", "ANTHROPIC_API_BASE"),
    DeepSeek: ("DEEPSEEK_API_KEY", "DEEPSEEK_API_BASE"),
    Gemini: ("GEMINI_API_KEY", "GEMINI_API_BASE"),
    Responses: ("OPENAI_API_KEY", "OPENAI_BASE_URL"),
}


class AdaptiveAnthropic(Anthropic):
    """A Claude model that thinks without being asked, as it must for a plain name to have reasoning."""

    def parse_body(self, body):
        return True, *super().parse_body(body)[1:]


def make_server(provider, *script):
    return (AdaptiveAnthropic if provider is Anthropic else provider)(*script)


def get_environment(provider, server):
    key_variable, url_variable = VARIABLES[provider]
    return {key_variable: "fake-key", url_variable: server.origin if provider is Anthropic else server.url}


def make_team(provider, store, output):
    gated_lookup = tool(find_order, name="lookup", needs_approval=True)
    agent = Agent("Billing", model=provider.name, instructions="Help.", tools=[gated_lookup], output=output)
    return Team([agent], store=store)


async def write_sessions():
    async with SQLiteStore(DATABASE) as store:
        for provider in VARIABLES:
            for output in (None, int):
                with make_server(provider, LOOKUPS) as server:
                    os.environ.update(get_environment(provider, server))
                    result = await make_team(provider, store, output).run(
                        "Hello", f"{provider.__name__}-{output is int}"
                    )
                    assert len(result.pending) == 2


if __name__ == "__main__":
    asyncio.run(write_sessions())

"""Three parallel specialists, for `gravity worker`: one finishes, one blocks in a tool, and one needs approval."""

import asyncio
import os
from pathlib import Path

from benchmarks.locations import open_store
from gravity import Agent, Handoff, Parallel, Router, Team, tool
from gravity.testing import FunctionModel, call


def build_team(store, directory):
    def make_specialist(name, blocks=False, **options):
        async def review() -> str:
            with Path(directory, "effects").open("a") as file:
                file.write(f"{name}\n")
            if blocks:
                await asyncio.Event().wait()
            return "reviewed"

        def reply(request):
            return f"{name} is done." if request.messages[-1]["role"] == "tool" else call("review")

        return Agent(name, model=FunctionModel(reply), tools=[tool(review, **options)])

    specialists = [
        make_specialist("Fast"),
        make_specialist("Slow", blocks=True),
        make_specialist("Gated", needs_approval=True),
    ]

    def route(ctx):
        return " ".join(ctx.payload) if ctx.payload else Parallel([Handoff(each) for each in specialists])

    return Team([Router("Lead", route), *specialists], store=store)


if "APP_STORE" in os.environ:
    team = build_team(
        open_store(os.environ["APP_STORE"], lease=float(os.environ["APP_LEASE"])), os.environ["APP_DIRECTORY"]
    )

"""How well a real model routes public customer messages through triage to six specialists, with the default wording.

    python -m benchmarks.routing --base-url http://127.0.0.1:8090/v1 --out replies.json

Try new wordings with `--set development`, so that they are not tuned to the test set.
"""

import argparse
import itertools
import json
import re
import sys
from pathlib import Path

import anyio

from gravity import Agent, Model, OpenAICompatible, Team
from gravity.testing import RoutingCase, RoutingReport, evaluate_routing, read_cases

MESSAGES_PATH = Path(__file__).parents[2] / "shared" / "data" / "routing_messages.csv"
"""From the validation split of CLINC150 (Larson et al., 2019; CC BY 3.0), written and labelled by crowd workers."""

SPECIALISTS = {
    "banking": "Bank accounts, balances, transfers, bills and fraud.",
    "credit_cards": "Credit cards, credit limits, credit scores and rewards.",
    "travel": "Flights, hotels, luggage, visas, currencies and time zones.",
    "auto_and_commute": "Cars, fuel, maintenance, traffic, directions and rides.",
    "kitchen_and_dining": "Recipes, nutrition, restaurants and reservations.",
    "work": "Pay, taxes, time off, benefits and meetings.",
}

REPLY_FAULTS = {
    "began with a quotation mark": re.compile(r"""\A\s*["'\u201c\u2018]"""),
    "imitated the brief's markup": re.compile(r"</?\w+[ >_]|\A\s*<"),
    "spoke of a transfer": re.compile(
        r"\b(hand(ed|ing)? ?(you|off|over)|been (transferred|forwarded)|triage"
        r"|(transfer|connect|pass|forward|redirect)\w* (you|your (request|query|case|call)|the conversation)\b)",
        re.IGNORECASE,
    ),
}


class TruncatingModel(OpenAICompatible):
    """Accepts text that `max_tokens` truncated, where an agent would ask for a shorter reply."""

    async def complete(self, request):
        reply = await super().complete(request)
        if not reply.calls and reply.finish == "length":
            reply.finish = "stop"
        return reply


def build_team(triage_model: Model, specialist_model: Model) -> Team:
    specialists = [
        Agent(name, description=description, instructions=f"You handle {name} questions. Answer in one sentence.")
        for name, description in SPECIALISTS.items()
    ]
    instructions = "You are the front desk. Send each customer to the right team."
    triage = Agent("Triage", model=triage_model, instructions=instructions, handoffs=specialists)
    return Team([triage], model=specialist_model)


def select_cases(cases: list[RoutingCase], set_name: str, count: int | None) -> list[RoutingCase]:
    """Every fifth message is for development. The domains take turns, so that any `count` is balanced."""
    in_set = [case for index, case in enumerate(cases) if (index % 5 == 0) == (set_name == "development")]
    by_domain = [[case for case in in_set if case.expected == name] for name in SPECIALISTS]
    return [case for row in itertools.zip_longest(*by_domain) for case in row if case][:count]


def count_outcomes(report: RoutingReport) -> dict[str, int]:
    replies = [result.output for result in report.results if result.actual in SPECIALISTS]
    return {
        "messages": len(report.results),
        "reached the expected agent": len(report.results) - len(report.failures),
        "raised an error": sum(result.error is not None for result in report.results),
        "were answered by a specialist": len(replies),
        **{
            f"of those replies {name}": sum(bool(pattern.search(reply)) for reply in replies)
            for name, pattern in REPLY_FAULTS.items()
        },
    }


async def run_benchmark(arguments: argparse.Namespace) -> RoutingReport:
    def build_model(max_tokens: int) -> Model:
        return TruncatingModel(arguments.model, base_url=arguments.base_url, temperature=0, max_tokens=max_tokens)

    return await evaluate_routing(
        build_team(build_model(100), build_model(arguments.reply_tokens)),
        select_cases(read_cases(arguments.cases), arguments.set, arguments.count),
        concurrency=arguments.concurrency,
        on_progress=lambda finished_count, run_count: print(f"{finished_count} of {run_count}", file=sys.stderr),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base-url", required=True, help="an OpenAI-compatible server")
    parser.add_argument("--model", default="local")
    parser.add_argument("--cases", type=Path, default=MESSAGES_PATH, help="messages of the six domains")
    parser.add_argument("--set", choices=["test", "development"], default="test")
    parser.add_argument("--count", type=int, help="only this many messages")
    parser.add_argument("--reply-tokens", type=int, default=60, help="where a specialist's reply is truncated")
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--out", type=Path, help="a JSON file for every route and reply")
    arguments = parser.parse_args()
    report = anyio.run(run_benchmark, arguments)
    if arguments.out:
        rows = [
            {"message": result.message, "expected": result.expected, "actual": result.actual, "reply": result.output}
            for result in report.results
        ]
        arguments.out.write_text(json.dumps(rows, indent=1, ensure_ascii=False), "utf-8")
    for name, count in count_outcomes(report).items():
        print(f"{count:3}  {name}")


if __name__ == "__main__":
    main()

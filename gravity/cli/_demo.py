"""`gravity demo`: the support desk, in the terminal or in the inspector."""

from gravity import LiteLLM, Model, OpenAICompatible, Team
from gravity.cli._app import open_app
from gravity.cli._errors import CommandError
from gravity.cli._loader import AppName
from gravity.cli._requests import print_requests
from gravity.cli._terminal import stdout
from gravity.cli._timeline import Timeline, print_usage
from gravity.cli._turns import EventPrinter, consume_stream
from gravity.demo import QUESTION, desk

_SAMPLE_MESSAGES = {
    "charged-twice": QUESTION,
    "app-crash": "The app crashes when I open my basket.",
    "complaint": "The courier was rude, and I want to complain.",
    "refund": "Please refund the second charge for order 1042.",
}


def build_team(model_name: str | None, base_url: str | None, api_key: str | None) -> Team:
    if model_name:
        team = desk(_make_model(model_name, base_url, api_key))
        stdout.print_line(f"Model: {model_name}", "dim")
        return team
    if base_url:
        raise CommandError("--base-url needs --model, the name of the model on that server.")
    stdout.print_line("The model is a stand-in that matches keywords. Give --model NAME to use a real one.", "dim")
    return desk()


def run_demo_turn(team: Team, text: str | None) -> None:
    with open_app(AppName("demo"), team) as app:
        stream = team.stream(text or QUESTION, "demo")
        result = app.run(consume_stream(stream, Timeline(team.agents).print_events))
        print_usage(result.usage)
        stdout.print_line()
        stdout.print_line(" -> ".join(result.path), "magenta")
        EventPrinter().print_message(result.last_agent.name, result.output or "")
        print_requests(app, result.pending)
    if result.pending:
        stdout.print_line("To answer requests like this one, open the inspector: gravity demo --serve", "dim")


def add_sample_sessions(team: Team) -> None:
    with open_app(AppName("demo"), team) as app:
        for session_id, text in _SAMPLE_MESSAGES.items():
            app.run(team.run(text, session_id))


def _make_model(name: str, base_url: str | None, api_key: str | None) -> Model | str:
    if base_url:
        # A small local model chooses tools well only at temperature 0, and may not stop by itself.
        return OpenAICompatible(name, base_url=base_url, api_key=api_key or None, temperature=0, max_tokens=1024)
    if api_key:
        return LiteLLM(name, api_key=api_key)
    return name

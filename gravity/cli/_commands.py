"""The commands and their options."""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal
lazy from importlib import metadata

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from gravity import Deny, Emitter, Event, Request
from gravity.cli import _control, _listings, _sweep
from gravity.cli._app import open_app
from gravity.cli._chat import Chat, open_chat_session
from gravity.cli._decisions import Candidates, apply_decision, get_operator_name, make_answers, make_approvals
from gravity.cli._errors import CommandError
from gravity.cli._loader import AppName, load_integration, load_team
from gravity.cli._requests import format_next_command, print_requests
from gravity.cli._terminal import escape_line, stdout
from gravity.cli._turns import EventPrinter, run_turn
lazy from gravity.cli._demo import add_sample_sessions, build_team, run_demo_turn
lazy from gravity.cli._evaluation import EvaluationOptions, parse_accuracy, run_evaluation


@dataclass
class Settings:
    debug: bool = False
    namespace: str | None = None


class _EscapingGroup(TyperGroup):
    """Escapes usage errors, which quote the arguments."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "format_message") and hasattr(error, "message"):
                error.message = escape_line(error.message)
            raise


# Plain help: typer's rich help loads a Markdown parser, which doubles the time that --help takes.
cli = typer.Typer(cls=_EscapingGroup, add_completion=False, no_args_is_help=True, rich_markup_mode=None)


def _add_namespace(context: typer.Context, name: AppName) -> AppName:
    return AppName(name.spec, context.ensure_object(Settings).namespace)


AppSpec = Annotated[
    AppName,
    Argument(
        metavar="APP",
        parser=AppName,
        callback=_add_namespace,
        help="The team or agent, as module:attribute, such as app:team.",
    ),
]
SessionId = Annotated[str, Argument(metavar="SESSION", help="An id from `gravity sessions`.")]
RequestId = Annotated[str, Argument(metavar="ID", help="An id from `gravity inbox`.")]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]
Operator = Annotated[str | None, Option(metavar="NAME", help="The name to record. By default, your login name.")]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="List only the first N.")]
Host = Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, metavar="N", help="The port to listen on.")]
Token = Annotated[str | None, Option(envvar="GRAVITY_TOKEN", help="The operators' token. By default, a new one.")]
Prefix = Annotated[str, Option(metavar="TEXT", help="List only for the session ids that begin with this.")]
StatusFilter = Annotated[
    Literal["idle", "ready", "running", "waiting", "stopped", "failed"] | None,
    Option(case_sensitive=False, help="List only the sessions with this status."),
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        stdout.print_line(f"gravity {metadata.version('gravity-handoff')}")
        raise typer.Exit


@cli.callback()
def read_global_options(
    context: typer.Context,
    debug: Annotated[bool, Option("--debug", help="Show the traceback of an error.")] = False,
    namespace: Annotated[str | None, Option(metavar="NAME", help="Use this namespace of the team's store.")] = None,
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Inspect and operate a team of agents. APP is module:attribute, imported from the current directory."""
    settings = context.ensure_object(Settings)
    settings.debug = debug
    settings.namespace = namespace


@cli.command("demo")
def run_demo(
    text: Annotated[str | None, Argument(metavar="[TEXT]", help="The customer's message.")] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="provider/model, or the name at --base-url.")] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="An OpenAI-compatible server.")] = None,
    api_key: Annotated[str | None, Option(metavar="KEY", envvar="GRAVITY_API_KEY", help="The model's key.")] = None,
    serve: Annotated[bool, Option("--serve", help="Open the desk in the inspector.")] = False,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    token: Token = None,
) -> None:
    """Run a support desk, and print its events as they happen."""
    if not serve:
        run_demo_turn(build_team(model, base_url, api_key), text)
        return
    run_server = load_integration("web", "serve")
    team = build_team(model, base_url, api_key)
    if text:
        run_demo_turn(team, text)
    if not model:
        add_sample_sessions(team)
    run_server(team, host=host, port=port, token=token, open_browser=True)


@cli.command("chat")
def run_chat(
    spec: AppSpec,
    session: Annotated[str | None, Option(metavar="ID", help="Start or continue this session.")] = None,
    by: Operator = None,
) -> None:
    """Chat with the team. Piped input is one message a line."""
    with open_app(spec) as app:
        chat = Chat(app, open_chat_session(app, session), get_operator_name(by))
        if sys.stdin.isatty():
            chat.run_interactive()
        elif not chat.run_piped():
            raise typer.Exit(1)


@cli.command("graph")
def print_graph(spec: AppSpec, as_json: JsonFlag = False) -> None:
    """Print the members and their handoffs, as a Mermaid flowchart."""
    _listings.print_graph(load_team(spec), as_json)


@cli.command("sessions")
def list_sessions(
    spec: AppSpec, status: StatusFilter = None, prefix: Prefix = "", limit: Limit = None, as_json: JsonFlag = False
) -> None:
    """List the stored sessions, the latest first."""
    with open_app(spec) as app:
        app.run(_listings.print_sessions(app, status, prefix, limit, as_json))


@cli.command("show")
def show_session(
    spec: AppSpec,
    session_id: SessionId,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing new events.")] = False,
    full: Annotated[bool, Option("--full", help="Do not truncate long arguments, results and payloads.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print a session's timeline, with its usage and cost."""
    with open_app(spec) as app:
        session = app.get_session(session_id)
        if as_json:
            app.run(_listings.print_events_as_json(session, follow=follow))
        else:
            app.run(_listings.print_timeline(app.team, session, follow=follow, full=full))


@cli.command("inbox")
def list_requests(spec: AppSpec, prefix: Prefix = "", limit: Limit = None, as_json: JsonFlag = False) -> None:
    """List the open requests, the oldest first."""
    with open_app(spec) as app:
        app.run(_listings.print_inbox(app, prefix, limit, as_json))


def _resolve_request(
    spec: AppName, request_id: str, kinds: Sequence[str], make_candidates: Callable[[Request | None], Candidates]
) -> None:
    """`make_candidates` gets None for a closed request, and the engine then reports who closed it."""
    request_id = request_id.strip()
    with open_app(spec) as app:
        session = app.get_request_session(request_id)
        request = app.find_open_request(session, request_id)
        if request and request.kind not in kinds:
            command = format_next_command(app, request)
            raise CommandError(f"Request {request.id} is of kind {request.kind!r}, and is still open. Use: {command}")
        result = apply_decision(app, session, request_id, make_candidates(request))
        print_requests(app, result.pending)


@cli.command("approve")
def approve_request(
    spec: AppSpec,
    request_id: RequestId,
    edits: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Change one argument. May be repeated.")
    ] = None,
    args: Annotated[str | None, Option(metavar="JSON", help="Replace all the arguments.")] = None,
    by: Operator = None,
) -> None:
    """Approve a call, and print the turn's answer."""
    name = get_operator_name(by)
    _resolve_request(spec, request_id, ["approval"], lambda request: make_approvals(request, name, args, edits or ()))


@cli.command("deny")
def deny_request(
    spec: AppSpec,
    request_id: RequestId,
    reason: Annotated[str | None, Option(metavar="TEXT", help="The reason, which the model reads.")] = None,
    by: Operator = None,
) -> None:
    """Deny a call or a question, and print the turn's answer."""
    denial = Deny(reason, get_operator_name(by))
    _resolve_request(spec, request_id, ["approval", "ask"], lambda _: Candidates([denial]))


def _refuse_unknown_option(value: str) -> None:
    if value.startswith("--") and "--" not in sys.argv:
        raise CommandError(f"There is no option {value}. If that is the value, put -- before it.")


@cli.command("answer", context_settings={"ignore_unknown_options": True})  # so that -5 is a value
def answer_request(
    spec: AppSpec,
    request_id: RequestId,
    value: Annotated[str, Argument(metavar="VALUE", help="Text, a number, yes or no, or JSON, as the question needs.")],
    by: Operator = None,
) -> None:
    """Answer a question, and print the turn's answer."""
    _refuse_unknown_option(value)
    _resolve_request(spec, request_id, ["ask"], lambda request: make_answers(request, value, get_operator_name(by)))


@cli.command("say")
def send_operator_message(
    spec: AppSpec, session_id: SessionId, text: Annotated[str, Argument(metavar="TEXT")], by: Operator = None
) -> None:
    """Write to the user, as the person who holds a session."""
    with open_app(spec) as app:
        result = app.run(app.team.say(app.get_session(session_id), text, by=get_operator_name(by)))
    stdout.print_line(f"{result.last_agent.name}: {text}")


@cli.command("transfer")
def transfer_session(
    spec: AppSpec, session_id: SessionId, member: Annotated[str, Argument(metavar="MEMBER")], by: Operator = None
) -> None:
    """Transfer a session to a person, or to an agent, who then replies."""
    printer = EventPrinter()

    def print_event(event: Event) -> None:
        with contextlib.suppress(BrokenPipeError):
            printer.print_event(event)

    emitter = Emitter()
    emitter.on("*", print_event)
    with open_app(spec) as app:
        session = app.get_session(session_id)
        result = app.run(app.team.transfer(session, member, by=get_operator_name(by), events=emitter))
        print_requests(app, result.pending)


@cli.command("cancel")
def cancel_turn(spec: AppSpec, session_id: SessionId, by: Operator = None) -> None:
    """Stop a session's turn, in whichever process it runs."""
    with open_app(spec) as app:
        _control.cancel_turn(app, app.get_session(session_id), get_operator_name(by))


@cli.command("signal", context_settings={"ignore_unknown_options": True})
def send_signal(
    spec: AppSpec,
    session_id: SessionId,
    name: Annotated[str, Argument(metavar="NAME", help="The signal that a tool's Wait names.")],
    data: Annotated[str | None, Argument(metavar="[DATA]", help="JSON, or text.")] = None,
    message_id: Annotated[str | None, Option(metavar="ID", help="A repeat with this id is stored once.")] = None,
) -> None:
    """Store a signal for a tool that waits, or will wait, for it."""
    _refuse_unknown_option(name)
    _refuse_unknown_option(data or "")
    with open_app(spec) as app:
        _control.send_signal(app, app.get_session(session_id), name, data, message_id)


@cli.command("rewind")
def rewind_session(
    spec: AppSpec,
    session_id: SessionId,
    seq: Annotated[int, Argument(metavar="SEQ", help="The number of a user_message in `gravity show`.")],
) -> None:
    """Withdraw the turn that a user's message began, and all later ones."""
    with open_app(spec) as app:
        session = app.get_session(session_id)
        app.run(session.rewind(seq))
    stdout.print_line(f"Session {session.id} is back before message {seq}. Tools that ran are not undone.")


@cli.command("fork")
def fork_session(
    spec: AppSpec,
    session_id: SessionId,
    at: Annotated[int | None, Option(metavar="SEQ", help="Rewind the copy to before this user_message.")] = None,
    copy_id: Annotated[str | None, Option("--id", metavar="ID", help="The copy's id. By default, a new one.")] = None,
) -> None:
    """Copy a session, and print the copy's id."""
    if copy_id is not None and not copy_id.strip():
        raise CommandError("--id is blank. Give an id, or omit the option for a new one.")
    with open_app(spec) as app:
        stdout.print_line(app.run(app.get_session(session_id).fork(at, copy_id and copy_id.strip())).id)


@cli.command("resume")
def resume_session(spec: AppSpec, session_id: SessionId) -> None:
    """Continue a turn after an error or a crash."""
    with open_app(spec) as app:
        result = run_turn(app, app.team.stream(session=app.get_session(session_id)))
        print_requests(app, result.pending)


@cli.command("sweep")
def sweep_sessions(
    context: typer.Context,
    spec: AppSpec,
    every: Annotated[
        float | None, Option(metavar="SECONDS", help="Run until stopped, and poll the store at this interval.")
    ] = None,
) -> None:
    """Run submitted work and retries, expire overdue requests, and resume abandoned sessions."""
    if every is not None and not 0 < every < math.inf:
        raise typer.BadParameter("give a number of seconds above 0.", param_hint="--every")
    debug = context.ensure_object(Settings).debug
    with open_app(spec) as app:
        if every:
            app.run(_sweep.run_worker(app, every, debug))
        elif not app.run(_sweep.sweep_once(app, debug)):
            raise typer.Exit(1)


@cli.command("check")
def check_sessions(spec: AppSpec, as_json: JsonFlag = False) -> None:
    """List the stored sessions that this code could not resume."""
    with open_app(spec) as app:
        if not app.run(_listings.check_sessions(app, as_json)):
            raise typer.Exit(1)


@cli.command("eval")
def evaluate_app(
    spec: AppSpec,
    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="CSV or JSON Lines, with message and expected_agent.")
    ] = None,
    stored: Annotated[bool, Option("--stored", help="Replay the stored turns, in place of FILE.")] = False,
    min_accuracy: Annotated[str, Option(metavar="FRACTION", help="Fail below this, such as 0.9 or 90%.")] = "0",
    repeats: Annotated[int, Option(min=1, metavar="N", help="The runs of each case.")] = 1,
    concurrency: Annotated[int, Option(min=1, metavar="N", help="The runs in progress at once.")] = 8,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Only the first N cases, or the latest N sessions.")
    ] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="The encoding of FILE, if not Unicode.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure which agent answers each message. Models and handoffs run, and other tools do not."""
    if stored == (file is not None):
        raise CommandError("Give either a FILE of cases or --stored.")
    options = EvaluationOptions(file, encoding, limit, repeats, concurrency, parse_accuracy(min_accuracy), as_json)
    with open_app(spec) as app:
        app.run(run_evaluation(app, options))


@cli.command("serve")
def serve_app(
    spec: AppSpec,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    token: Token = None,
    a2a: Annotated[bool, Option("--a2a", help="Also serve A2A, with an agent card.")] = False,
) -> None:
    """Serve the inspector and the AG-UI endpoint."""
    run_server = load_integration("web", "serve")
    if a2a:
        load_integration("a2a", "RemoteAgent")  # reports a missing extra
    run_server(load_team(spec), host=host, port=port, token=token, a2a=a2a)


@cli.command("worker")
def run_temporal_worker(
    spec: AppSpec,
    temporal: Annotated[str, Option(metavar="ADDRESS", help="The Temporal server, as host:port.")],
    namespace: Annotated[str, Option(metavar="NAME", help="The Temporal namespace.")] = "default",
    task_queue: Annotated[str | None, Option(metavar="NAME", help="The task queue to poll.")] = None,
    max_turns: Annotated[int, Option(min=1, metavar="N", help="The maximum number of concurrent turns.")] = 100,
) -> None:
    """Run the team's turns as a Temporal worker, until stopped."""
    run_worker = load_integration("temporal", "run_worker")
    with open_app(spec) as app:
        app.run(run_worker(app.team, temporal, namespace=namespace, task_queue=task_queue, max_turns=max_turns))

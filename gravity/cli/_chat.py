"""`gravity chat`: interactive, or from a pipe."""

import contextlib
import importlib
import io
import shlex
import sys
from collections.abc import Iterator

from gravity import Deny, Event, GravityError, GuardError, Human, InvalidAnswerError, Request, Result, Session
from gravity.cli._app import App
from gravity.cli._decisions import Candidates, apply_decision, make_answers, make_approvals
from gravity.cli._errors import CommandError, print_error
from gravity.cli._requests import format_request, print_requests
from gravity.cli._terminal import stderr, stdout
from gravity.cli._turns import EventPrinter, run_turn
from gravity.transcript import extract_messages


def open_chat_session(app: App, session_id: str | None) -> Session:
    """The session that `--session` names, or a new one."""
    if session_id is None:
        session = app.team.store.session()
        if app.is_durable:
            command = app.format_command("chat", "--session", session.id)
            stderr.print_line(f"To come back to this session: {command}", "dim")
        return session
    if not session_id.strip():
        raise CommandError("--session is blank. Give an id, or omit the option for a new session.")
    if not app.is_durable:
        stderr.print_line("This team keeps its sessions in memory, so this one ends with the command.", "dim")
    return app.find_session(session_id) or app.team.store.session(session_id.strip())


class Chat:
    """One session's chat. `by` is the operator's name, which is stored with decisions."""

    def __init__(self, app: App, session: Session, by: str) -> None:
        self._app = app
        self._session = session
        self._by = by
        self._printed_request_ids: set[str] = set()
        self._last_read_seq = 0
        self._own_seqs: set[int | None] = set()
        """The events after `_last_read_seq` that this process stored, and therefore printed."""

    def run_piped(self) -> bool:
        """Send each line of standard input that is not blank. Returns False if a guard refused one."""
        all_accepted = True
        for text in _read_piped_lines():
            try:
                self._print_new_requests(self._send_message(text).pending)
            except GuardError as error:
                print_error(error)
                all_accepted = False
        return all_accepted

    def run_interactive(self) -> None:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() editing and history
        stderr.print_line(f"Chatting with {', '.join(self._app.team.agents)}. Ctrl-D exits.", "dim")
        self._last_read_seq = len(self._app.run(self._session.events()))
        self._app.team.events.on("*", self._record_own_event)
        try:
            while True:
                # The prompt is outside both blocks, so that a failing store cannot make the loop spin.
                with _print_gravity_errors():
                    self._prompt_for_decisions()
                text = input("\nYou: ").strip()
                with _print_gravity_errors():
                    self._print_messages_from_other_processes()
                    if text:
                        self._send_message(text)
        except EOFError:
            return
        finally:
            stdout.print_line()

    def _send_message(self, text: str) -> Result:
        result = run_turn(self._app, self._app.team.stream(text, self._session, on_pending="keep"))
        if isinstance(result.last_agent, Human):
            stdout.print_line(f"* The message waits for {result.last_agent.name}.", "yellow")
        return result

    def _record_own_event(self, event: Event) -> None:
        if event.session_id == self._session.id:
            self._own_seqs.add(event.seq)

    def _print_messages_from_other_processes(self) -> None:
        new_events = self._app.run(self._session.events(self._last_read_seq))
        for event in new_events:
            if event.seq in self._own_seqs:
                continue
            for message in extract_messages(self._app.team, event):
                if message.agent is not None:
                    EventPrinter().print_message(message.agent, message.text)
        self._last_read_seq += len(new_events)
        self._own_seqs.clear()

    def _print_new_requests(self, requests: list[Request]) -> None:
        new_requests = [request for request in requests if request.id not in self._printed_request_ids]
        self._printed_request_ids.update(request.id for request in new_requests)
        print_requests(self._app, new_requests)

    def _prompt_for_decisions(self) -> None:
        """Prompt once for each open request, including those that the decisions lead to."""
        prompted_ids: set[str] = set()
        while request := self._find_next_request(prompted_ids):
            prompted_ids.add(request.id)
            if request.kind in ("human", "signal"):
                self._print_new_requests([request])
                continue
            stdout.write(format_request(request))
            prompt = self._prompt_for_answer if request.kind == "ask" else self._prompt_for_approval
            while candidates := prompt(request):
                try:
                    apply_decision(self._app, self._session, request.id, candidates)
                    break
                except InvalidAnswerError as error:
                    print_error(error)

    def _find_next_request(self, excluded_ids: set[str]) -> Request | None:
        pending = self._app.run(self._session.pending())
        return next((request for request in pending if request.id not in excluded_ids), None)

    def _prompt_for_answer(self, request: Request) -> Candidates | None:
        text = input("Your answer (Enter leaves it waiting): ").strip()
        return make_answers(request, text, self._by) if text else None

    def _prompt_for_approval(self, request: Request) -> Candidates | None:
        """None leaves the request open. Only an explicit yes or an edit approves."""
        while choice := input("Approve? y(es), n(o), e(dit), or Enter to leave it waiting: ").strip().lower():
            if choice in ("y", "yes"):
                return make_approvals(request, self._by)
            if choice in ("n", "no"):
                return Candidates([Deny(by=self._by)])
            if choice in ("e", "edit"):
                try:
                    if edits := shlex.split(input("Approve with (NAME=VALUE ...): ")):
                        return make_approvals(request, self._by, edits=edits)
                except (CommandError, ValueError) as error:
                    print_error(CommandError(error))
        return None


def _read_piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        yield from filter(None, map(str.strip, sys.stdin))
    except UnicodeDecodeError:
        raise CommandError("The input is not UTF-8 text. Save it as UTF-8, with one message a line.") from None


@contextlib.contextmanager
def _print_gravity_errors() -> Iterator[None]:
    try:
        yield
    except GravityError as error:
        print_error(error)

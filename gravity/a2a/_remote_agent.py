"""A member that another system runs."""

from collections.abc import Callable, Iterable
from typing import Any, TypeForm

from gravity import Agent, Ask, Context, Handoff, Member, Store, Team, tool
from gravity.a2a._connection import Headers, RemoteEndpoint
from gravity.a2a._remote_model import RemoteModel
from gravity.a2a._view import CHECKPOINT_TOOL, QUESTION_TOOL
from gravity.agent import Instructions
from gravity.aliases import Duration
from gravity.toolkit import to_seconds


@tool(name=CHECKPOINT_TOOL, idempotent=True)
async def _confirm_checkpoint() -> str:
    """Store the progress of the remote task."""
    return "Stored."


@tool(name=QUESTION_TOOL, idempotent=True)
async def _ask_question(question: str) -> Ask:
    """Ask the user the remote agent's question."""
    return Ask(question)


class RemoteAgent[Deps = Any, Output = Any](Agent[Deps, Output]):
    """An agent behind an A2A server, as the target of any handoff. It is sent its view, and nothing else.

    Its question is a request of kind `ask`. If it is down, slow or malformed, the run raises `RemoteAgentError`, and
    `resume` continues the same remote task. The arguments that are not listed here are those of `Agent`.

    Args:
        url: The base URL, below which the server has `/.well-known/agent-card.json`.
        headers: Sent with each request, or a function without parameters, sync or async, that returns them.
        timeout: How long to wait for the task's next result or question.
        allowed_origins: Origins besides that of `url` to which the card may direct requests, with `headers`.
        instructions: Sent at the start of each task.
    """

    def __init__(
        self,
        name: str,
        url: str,
        *,
        headers: Headers | None = None,
        timeout: Duration = 600.0,
        allowed_origins: Iterable[str] = (),
        description: str | None = None,
        instructions: Instructions[Deps] = "",
        then: str | Member | Team | Handoff | None = None,
        output: TypeForm[Output] | None = None,
        guards: Iterable[Callable[[Context[Deps]], object]] = (),
        answer_guards: Iterable[Callable[[Context[Deps], Output], object]] = (),
        store: Store | None = None,
    ) -> None:
        endpoint = RemoteEndpoint(name, url, headers, allowed_origins)
        model = RemoteModel(endpoint, url, to_seconds(timeout, "timeout"))
        super().__init__(
            name,
            model=model,
            description=description,
            instructions=instructions,
            tools=[_ask_question],
            handoffs=[_confirm_checkpoint],  # other agents are not shown the calls of these
            then=then,
            output=output,  # type: ignore[arg-type]  # mypy drops None from this TypeForm parameter
            guards=guards,
            answer_guards=answer_guards,
            store=store,
        )
        self.url = url
        for event_type in ("run_cancelled", "run_failed", "run_suspended", "run_completed"):
            self.events.on(event_type, model.cancel_aborted_tasks)

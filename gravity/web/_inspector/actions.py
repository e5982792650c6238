"""The commands that change a session. Each names what the operator saw, and is refused if that is outdated."""

from typing import Any, Literal

from starlette.exceptions import HTTPException

from gravity import END, PARENT, Answer, Approve, Deny, Handoff, Session, events
from gravity.transcript import Message
from gravity.web._http import Seq
from gravity.web._inspector.command import Command, CommandContext, SessionCommand
from gravity.web._supervisor import Turn, TurnInput


class ResolveRequest(Command):
    id: str
    decision: Literal["approve", "deny", "answer"]
    args: dict[str, Any] | None = None
    reason: str | None = None
    value: Any = None

    async def execute(self, context: CommandContext) -> None:
        session_id = await context.team.store.locate(self.id.strip())
        if session_id is None or not await context.operator.owns(session_id):
            raise HTTPException(404, "There is no such request.")
        name = context.operator.name
        decisions: dict[str, Approve | Deny | Answer] = {
            "approve": Approve(self.args, name),
            "deny": Deny(self.reason, name),
            "answer": Answer(self.value, name),
        }
        await _start_turn(context, session_id, TurnInput(answers={self.id: decisions[self.decision]}))


class SendCustomerMessage(SessionCommand):
    """Write as the customer. Open requests stay open, whatever the app does with a real customer's message."""

    text: str
    message_id: str

    async def execute(self, context: CommandContext) -> None:
        session = await self.open_session(context, must_exist=False)
        await _send_customer_message(context, session, Message(self.message_id, None, self.text))


class SendReply(SessionCommand):
    """Write as the person who holds the session by the request `request_id`."""

    text: str
    message_id: str | None = None
    request_id: str | None = None

    async def execute(self, context: CommandContext) -> None:
        session = await self.open_session(context)
        await context.supervisor.run_detached(
            lambda: context.team.say(
                session, self.text, by=context.operator.name, message_id=self.message_id, request_id=self.request_id
            )
        )


class TransferSession(SessionCommand):
    """Take the session over, or with `request_id` hand it on from the person who holds it by that request."""

    target: str | None = None
    exit: Literal["END", "PARENT"] | None = None
    note: str | None = None
    request_id: str | None = None

    async def execute(self, context: CommandContext) -> None:
        if self.exit is None and self.target is not None:
            handoff = Handoff(self.target, payload=self.note)
        elif self.exit is not None and self.target is None:
            handoff = Handoff({"END": END, "PARENT": PARENT}[self.exit], payload=self.note)
        else:
            raise HTTPException(422, "Give either target or exit.")
        session = await self.open_session(context)
        await context.supervisor.run_detached(
            lambda: context.team.transfer(
                session, handoff, by=context.operator.name, request_id=self.request_id, submit_on_cancel=True
            )
        )


class ResumeSession(SessionCommand):
    async def execute(self, context: CommandContext) -> None:
        await _start_turn(context, await self.open_session(context), TurnInput())


class StopTurn(SessionCommand):
    """`seen_seq` is that of the last event on the page."""

    seen_seq: Seq

    async def execute(self, context: CommandContext) -> None:
        session = await self.open_session(context)
        if await _list_turn_starts(session, self.seen_seq):
            raise HTTPException(409, "A new turn has begun, so nothing was stopped.")
        await context.supervisor.run_detached(lambda: context.team.cancel_turn(session, by=context.operator.name))


class RetryMessage(SessionCommand):
    """Withdraw the turn of the message `seq` and all later ones, and write `text` as the customer in its place."""

    seq: Seq
    seen_seq: Seq
    text: str
    message_id: str

    async def execute(self, context: CommandContext) -> None:
        session = await self.open_session(context)
        if not self.text.strip():
            raise HTTPException(422, "The message is blank.")
        later_events = await session.events(self.seq)
        # A repeat after a lost response finds either step done.
        is_rewound = any(event.type == "rewound" and event.message == self.seq for event in later_events[-1:])
        is_stored = any(event.type == "user_message" and event.message_id == self.message_id for event in later_events)
        if not (is_rewound or is_stored):
            if self.seq + len(later_events) != self.seen_seq:
                raise HTTPException(409, "The session has changed, so nothing was withdrawn. Read it, and try again.")
            await session.rewind(self.seq, expected_length=self.seen_seq)
        await _send_customer_message(context, session, Message(self.message_id, None, self.text))


class ForkSession(SessionCommand):
    """Copy the session to `fork_id`, without the turn of the message `at` and later ones if that is given."""

    fork_id: str
    at: Seq | None = None

    async def execute(self, context: CommandContext) -> None:
        session = await self.open_session(context)
        fork = await context.open_session(self.fork_id)
        is_repeat = any(event.type == "forked" and event.source == session.id for event in await fork.events())
        if not is_repeat:
            await session.fork(self.at, fork.id)


async def _start_turn(context: CommandContext, session: Session | str, turn_input: TurnInput) -> None:
    await context.supervisor.start_turn(Turn(session, turn_input, has_reader=False))


async def _send_customer_message(context: CommandContext, session: Session, message: Message) -> None:
    await _start_turn(context, session, TurnInput([message], on_pending="keep"))


async def _list_turn_starts(session: Session, after: int) -> list[events.UserMessage]:
    new_events = await session.events(after)
    return [event for event in new_events if isinstance(event, events.UserMessage) and not event.same_turn]

"""The messages that a customer sees: the conversation without tools, payloads and internal work."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gravity import events
from gravity.agent import Agent
from gravity.stores.base import Session
from gravity.team import Team

__all__ = [
    "GENERATED_ID_PREFIX",
    "Message",
    "drop_withdrawn_events",
    "extract_messages",
    "is_customer_facing",
    "read_transcript",
    "select_transcript_events",
]

GENERATED_ID_PREFIX = "gravity-"
"""Starts the id of each message that was stored without a `message_id`. The event's `seq` follows."""


@dataclass(frozen=True)
class Message:
    """A message of the conversation.

    Attributes:
        id: Unique in the session, and the same whenever it is read.
        agent: The member that wrote it, or None for the user.
        content: Text, or chat-completions content parts.
    """

    id: str
    agent: str | None
    content: str | list[dict[str, Any]]

    @property
    def text(self) -> str:
        """The content as text, with a placeholder such as `[image_url]` for each attachment."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.get("text", f"[{part['type']}]") for part in self.content)


def is_customer_facing(team: Team, event: events.Event) -> bool:
    """Whether the model's text in this `text_delta` or `model_finished` is meant for the customer.

    It is not under a returning handoff or in a branch, or if it is typed output that `then=` passes on as a payload.
    """
    member = team.agents.get(event.agent)
    is_payload = isinstance(member, Agent) and member.output and member.then
    return not event.internal and not is_payload


def extract_messages(team: Team, event: events.Event) -> list[Message]:
    """The messages that a stored event adds to the conversation. A later event may withdraw them."""
    generated_id = f"{GENERATED_ID_PREFIX}{event.seq}"
    match event:
        case events.UserMessage(refused=True):
            return []
        case events.UserMessage(messages=None):
            return [Message(event.message_id or generated_id, None, event.content or "")]
        case events.UserMessage(messages=list() as imported):
            authors = {"user": None, "assistant": event.agent}
            return [
                Message(f"{generated_id}-{index}", authors[message["role"]], message["content"])
                for index, message in enumerate(imported)
                if message["role"] in authors and message["content"]
            ]
        case events.ModelFinished(kind="answer" | "calls") if event.content and is_customer_facing(team, event):
            return [Message(generated_id, event.agent, event.content)]
        case events.AgentMessage() if event.content and not event.internal:
            return [Message(generated_id, event.agent, event.content)]
    return []


def drop_withdrawn_events[E: events.Event](stored_events: Iterable[E]) -> list[E]:
    """The events without each `rewound`, and without the events that it withdraws."""
    kept: list[E] = []
    for event in stored_events:
        if isinstance(event, events.Rewound):
            while kept and (kept[-1].seq or 0) >= event.message:
                kept.pop()
        else:
            kept.append(event)
    return kept


def select_transcript_events[E: events.Event](stored_events: Iterable[E]) -> list[E]:
    """The events without withdrawn turns and refused messages."""
    kept = drop_withdrawn_events(stored_events)
    refused_seqs = {event.message for event in kept if isinstance(event, events.InputRefused) and event.results is None}
    return [event for event in kept if event.seq not in refused_seqs]


async def read_transcript(team: Team, session: Session | str, *, until: int | None = None) -> list[Message]:
    """The conversation, without withdrawn turns and refused messages. With `until`, as of the event with that `seq`."""
    if not isinstance(session, Session):
        session = team.store.session(session)
    transcript_events = select_transcript_events(await session.events(limit=until))
    return [message for event in transcript_events for message in extract_messages(team, event)]

"""Reading a remote agent's view: how far its task got, and what it has not been sent yet."""

import json
import re
from typing import Literal

from a2a.types import Part
from pydantic import BaseModel, ValidationError

from gravity import ModelRequest
from gravity.a2a._parts import build_parts, build_text_part
from gravity.aliases import Json

type Phase = Literal["prepared", "started", "asked", "completed"]

CHECKPOINT_TOOL = "a2a_checkpoint"
QUESTION_TOOL = "a2a_question"

_BRIEF_TAG = re.compile(r'^<handoff_brief from="(?:[^"\\]|\\.)*+" to=("(?:[^"\\]|\\.)*+")>$', re.MULTILINE)
"""The engine escapes this tag in the text of users, tools and agents."""


class Checkpoint(BaseModel, frozen=True):
    """The progress of a remote task. It is stored as the `native` data of each reply.

    Attributes:
        phase: The message is `prepared` and may have been sent; its task is `started`; the task has `asked` a
            question; or it is `completed`.
        owner: A hash of the session id and the URL. A fork, or another server, does not continue this context.
        message_id: The id of the next message. It is stored before that is sent, so every attempt has the same.
        status_key: Identifies the question that was asked.
    """

    phase: Phase
    owner: str
    message_id: str
    context_id: str = ""
    task_id: str = ""
    status_key: str = ""

    def to_native(self) -> Json:
        return {"a2a": self.model_dump()}


class View:
    """The messages of a request, and the checkpoints among them."""

    def __init__(self, request: ModelRequest, owner: str) -> None:
        self._agent = request.agent
        self._messages = request.messages
        self._native = request.native
        self._owner = owner
        self._last_index = self._find_checkpoint(allow_prepared=True)
        self.checkpoint = self._read_checkpoint(self._last_index)

    def has_new_input(self) -> bool:
        """Whether a message or a handoff follows the last checkpoint."""
        return any(message["role"] == "user" for message in self._messages[self._last_index + 1 :])

    def get_answer(self) -> str:
        """The result of the question that was asked at the last checkpoint."""
        return str(self._messages[self._last_index + 1]["content"])

    def get_context_id(self) -> str:
        """The remote context to continue, or "" for a new one."""
        checkpoint = self._read_checkpoint(self._find_context_checkpoint())
        return checkpoint.context_id if checkpoint else ""

    def build_unsent_parts(self) -> list[Part]:
        """The instructions, and all of the view that the remote context lacks."""
        context_index = self._find_context_checkpoint()
        parts: list[Part] = []
        previous: dict[str, Json] = {}
        for index, message in enumerate(self._messages):
            if message["role"] == "system" or index > context_index:
                parts += _build_message_parts(message, previous, is_own_reply=index in self._native)
            previous = message
        return parts

    def _find_context_checkpoint(self) -> int:
        """Each handoff starts a context, so that parallel branches share none. The index is -1 for a new context."""
        index = self._find_checkpoint(allow_prepared=False)
        checkpoint = self._read_checkpoint(index)
        if checkpoint is None or not checkpoint.context_id:
            return -1
        return -1 if any(map(self._has_own_brief, self._messages[index + 1 :])) else index

    def _has_own_brief(self, message: dict[str, Json]) -> bool:
        if message["role"] != "user":
            return False
        content = message["content"]
        texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
        return any(json.loads(target) == self._agent for text in texts for target in _BRIEF_TAG.findall(text))

    def _find_checkpoint(self, allow_prepared: bool) -> int:
        """The index of the last message with a checkpoint, or -1."""
        for index in sorted(self._native, reverse=True):
            checkpoint = self._read_checkpoint(index)
            if checkpoint and (allow_prepared or checkpoint.phase != "prepared"):
                return index
        return -1

    def _read_checkpoint(self, index: int) -> Checkpoint | None:
        native = self._native.get(index)
        if not isinstance(native, dict):
            return None
        try:
            checkpoint = Checkpoint.model_validate(native.get("a2a"))
        except ValidationError:  # another model wrote it
            return None
        return checkpoint if checkpoint.owner == self._owner else None


def _build_message_parts(message: dict[str, Json], previous: dict[str, Json], is_own_reply: bool) -> list[Part]:
    if message["role"] in ("system", "user"):
        return build_parts(message["content"])
    if message["role"] == "tool":
        question = _find_question(previous)
        if question is None:
            return []
        return [build_text_part(f"You asked: {question}\nThe answer: {message['content']}")]
    is_filler = previous.get("role") == "tool" and not is_own_reply  # it only keeps the roles alternating
    if is_filler or not message["content"] or message.get("tool_calls"):
        return []
    return [build_text_part(f"You replied: {message['content']}")]


def _find_question(message: dict[str, Json]) -> str | None:
    for call in message.get("tool_calls", ()):
        if call["function"]["name"] == QUESTION_TOOL:
            return str(json.loads(call["function"]["arguments"]).get("question"))
    return None

"""The record of one tool call."""

from collections.abc import Sequence

from gravity._journal.prompts import NO_RESULT
from gravity._journal.transitions import CALL_TRANSITIONS, CallStage, check_transition
from gravity.aliases import Json
from gravity.events import HandoffRecord

type EntryKey = tuple[int, ...]
"""The identity and sort order of an entry: the `seq` of its event, and its index in that event."""


class ToolCallState:
    """One tool call, from the model's reply to its one result. The class attributes are the initial values."""

    stage: CallStage = "new"
    branch_id: str | None = None
    error: str | None = None
    """Why the call cannot run, if the reply alone showed that."""
    is_transfer = False
    has_started = False
    idempotency_key = ""
    retry_of: ToolCallState | None = None
    """The call with an unknown outcome that this one repeats."""

    request_id: str | None = None
    edited_arguments: str | None = None
    continuation: Json = None
    """That of its latest question. With one, the call runs again once it has `answer`."""
    answer: Json = None
    is_detached = False
    """Its request outlived its turn, so `result` says that it waits, and the outcome is an entry of its own."""

    handoff: HandoffRecord | None = None
    has_callback_started = False
    answered_by: str | None = None
    """The agent that answered its returning handoff."""

    result: str | None = None
    attachments: Sequence[Json] = ()
    updates: Sequence[dict[str, Json]] = ()
    """The state updates that are not applied yet."""
    update_error = ""

    source: ToolCallState | None = None
    """The call that a filter changed into this one."""

    def __init__(self, id: str, agent: str, tool: str, arguments: str, reply_key: EntryKey = ()) -> None:
        self.id = id
        self.agent = agent
        self.tool = tool
        self.arguments = arguments
        self.reply_key = reply_key

    def move_to(self, stage: CallStage) -> None:
        self.stage = check_transition(CALL_TRANSITIONS, self.stage, stage)

    def get_result_text(self) -> str | None:
        """The result as models are shown it; None until there is one."""
        if self.update_error and self.result is not None:
            return f"{self.result}\n{self.update_error}"
        return self.result


def build_finished_call(agent: str, tool: str, arguments: str, result: str | None) -> ToolCallState:
    """A call that the engine did not run, such as an imported one. It gets an id when it is rendered."""
    call = ToolCallState("", agent, tool, arguments)
    call.stage = "done"
    call.has_started = True
    call.result = NO_RESULT if result is None else result
    return call

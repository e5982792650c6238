"""The only access of the corpus to internals. When they change, port these functions and keep what they return."""

from gravity._journal import scheduler
from gravity._journal.reducer import replay_records
from gravity._journal.state import SessionState
from gravity.stores._lease import read_state

# The corpus has the names of release 0.1.
STEP_NAMES = {
    scheduler.CompleteHandoff: "arrive",
    scheduler.RunDetachedCalls: "kept",
    scheduler.ApplyUpdates: "update",
    scheduler.RunCalls: "calls",
    scheduler.DecideHandoff: "switch",
    scheduler.DeliverAnswer: "conclude",
    scheduler.RequestReply: "think",
    scheduler.WaitForAnswer: "wait",
    scheduler.TurnEnded: "done",
}


def describe_next_step(state):
    step = scheduler.get_next_step(state, state.root)
    return [STEP_NAMES[type(step)], step.agent]


def replay_writes(events, lengths):
    """After each of `lengths` events: `[length, active agent, status, next step, its agent]`."""
    state = SessionState("session")
    for length in lengths:
        replay_records(state, events[state.length : length])
        yield [length, state.root.active_agent, scheduler.get_status(state), *describe_next_step(state)]


async def get_next_step(session):
    """`[step, agent]`. The step is a value of `STEP_NAMES`."""
    return await read_state(session.store, session.id, describe_next_step)


async def get_status(session):
    """The status as the events give it. A listing has the stored column instead."""
    return await read_state(session.store, session.id, scheduler.get_status)


async def get_visible_entries(session):
    """By agent, the entries that it may see, in order. An agent that may see none is left out."""

    def read_entries(state):
        histories = state.root.log.histories.items()
        return {agent: list(map(describe_entry, history.entries)) for agent, history in histories if history.entries}

    return await read_state(session.store, session.id, read_entries)


def describe_entry(entry):
    """The role is one of user, assistant, brief, mistake, note and summary. A call's result may be None."""
    return {
        "key": list(entry.key),
        "role": "note" if entry.role == "outcome" else entry.role,
        "agent": entry.agent,
        "content": entry.content,
        "payload": entry.handoff.payload if entry.role == "brief" else None,
        "calls": [
            {
                "tool": call.tool,
                "arguments": call.arguments,
                "result": call.get_result_text(),
                "image_count": len(call.attachments),
            }
            for call in entry.calls
        ],
    }

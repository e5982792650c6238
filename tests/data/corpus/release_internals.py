"""The same functions as `internals`, for release 0.1, against which `generate` runs."""

from gravity.journal.fold import Fold


def replay_writes(events, lengths):
    """After each of `lengths` events: `[length, active agent, status, next step, its agent]`."""
    fold = Fold("session")
    for length in lengths:
        fold.replay(events[fold.length : length])
        yield [length, fold.active, fold.status(), *fold.next()]


async def get_next_step(session):
    """`[step, agent]`. The step is one of arrive, kept, update, calls, switch, conclude, think, wait and done."""
    return list(await session.inspect(lambda fold: fold.next()))


async def get_status(session):
    """The status as the events give it. A listing has the stored column instead."""
    return await session.inspect(lambda fold: fold.status())


async def get_visible_entries(session):
    """By agent, the entries that it may see, in order. An agent that may see none is left out."""

    def read_entries(fold):
        sights = fold.log.sights.items()
        return {agent: [describe_entry(entry) for entry in sight.items] for agent, sight in sights if sight.items}

    return await session.inspect(read_entries)


def describe_entry(entry):
    """The role is one of user, assistant, brief, mistake, note and summary. A call's result may be None."""
    return {
        "key": list(entry.key),
        "role": entry.role,
        "agent": entry.agent,
        "content": entry.content,
        "payload": entry.extra.payload if entry.role == "brief" else None,
        "calls": [
            {"tool": call.tool, "arguments": call.arguments, "result": call.text(), "image_count": len(call.images)}
            for call in entry.calls
        ],
    }

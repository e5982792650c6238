async def list_message_seqs(session):
    """Return the `seq` of each stored `user_message`, withdrawn or not."""
    return [event.seq for event in await session.events() if event.type == "user_message"]

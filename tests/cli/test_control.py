"""The commands that reach a session from outside its turn."""

import time

import anyio

from gravity import SQLiteStore


def list_events(gravity, event_type):
    """Reads the store in this process, which is faster than a command."""

    async def read_events():
        async with SQLiteStore(gravity.directory / "sessions.db") as store:
            return await store.session("s").events()

    return [event.to_dict() for event in anyio.run(read_events) if event.type == event_type]


def test_cancel_stops_a_turn_in_another_process(gravity):
    chat = gravity.start("chat", "app:jobs", "--session", "s")
    chat.stdin.write(b"/hang {}\n")
    chat.stdin.flush()
    assert chat.stdout.readline() == b"* Jobs calls hang\n"
    assert "is cancelled" in gravity("cancel", "app:jobs", "s", "--by", "maria").stdout
    output = chat.communicate(b"Hello\n")[0].decode()
    assert "* the turn was cancelled by maria\nJobs: Heard: Hello" in output
    assert "nothing changed" in gravity("cancel", "app:jobs", "s").stdout
    assert "no session 'typo'" in gravity("cancel", "app:jobs", "typo", code=1).stderr


def test_a_signal_is_validated_and_stored_once(gravity):
    output = gravity("chat", "app:jobs", "--session", "s", input='/wait {"kind": "address"}').stdout
    assert "gravity signal app:jobs s shipped DATA" in output
    assert "still open" in gravity("signal", "app:jobs", "s", "shipped", "-5", code=1).stderr
    assert "not valid JSON" in gravity("signal", "app:jobs", "s", "shipped", "{city", code=1).stderr
    command = ("signal", "app:jobs", "s", "shipped", '{"city": "Oslo"}', "--message-id", "hook-1")
    assert "gravity resume app:jobs s" in gravity(*command).stdout
    assert "stored already" in gravity(*command).stdout
    assert "Oslo" in gravity("resume", "app:jobs", "s").stdout
    assert len(list_events(gravity, "signal_received")) == 1


def test_an_early_signal_is_kept_as_json(gravity):
    gravity("chat", "app:jobs", "--session", "s", input="Hello")
    assert "Nothing waits for it yet" in gravity("signal", "app:jobs", "s", "shipped", "[1, 2]").stdout
    gravity("chat", "app:jobs", "--session", "s", input='/wait {"kind": "list"}')
    assert [event["value"] for event in list_events(gravity, "request_resolved")] == [[1, 2]]


def test_listings_filter_by_prefix(gravity):
    for session in ("shop-1", "bank-1"):
        gravity("chat", "app:jobs", "--session", session, input='/refund {"order": "7"}')
    assert [info["id"] for info in gravity.run_json("sessions", "app:jobs", "--prefix", "shop")] == ["shop-1"]
    assert [item["session_id"] for item in gravity.run_json("inbox", "app:jobs", "--prefix", "bank")] == ["bank-1"]
    assert "no sessions under the prefix 'x'" in gravity("sessions", "app:jobs", "--prefix", "x").stderr


async def wait_for_lease_expiry(path):
    async with SQLiteStore(path) as store:
        while not await store.list_due(time.time()):
            await store.wait_for_work(0.05)


def test_sweep_fails_for_a_session_that_it_gives_up_after_crashes(gravity):
    gravity("chat", "app:crashing", "--session", "s", input="/crash {}", code=9)
    for code in (9, 9, 9, 1):
        anyio.run(wait_for_lease_expiry, gravity.directory / "sessions.db")
        result = gravity("sweep", "app:crashing", code=code)
    assert "Session 's' failed: Its turn crashed repeatedly" in result.stderr
    assert "Nothing was due" in gravity("sweep", "app:crashing").stderr


def test_chat_and_show_keep_branches_apart(gravity):
    chat_lines = gravity("chat", "app:parallel", "--session", "s", input="Go").stdout.splitlines()
    branches = [event["target_branch"] for event in list_events(gravity, "handoff_started") if not event["returned"]]
    timeline = gravity("show", "app:parallel", "s").stdout
    assert len(set(branches)) == 2
    for branch in branches:
        assert f"* [{branch}] Worker: Checked one document." in chat_lines
        assert f"-> Worker [{branch}]" in timeline
        assert f"[{branch}] (function) Checked one document." in timeline
    assert chat_lines[-1] == "Map: Both are done."


def test_fork_and_rewind_leave_the_withdrawn_events_readable(gravity):
    gravity("chat", "app:jobs", "--session", "s", input="One\nTwo")
    seq = str(list_events(gravity, "user_message")[1]["seq"])
    assert gravity("fork", "app:jobs", "s", "--at", seq, "--id", "copy").stdout == "copy\n"
    copied_events = gravity.run_json("show", "app:jobs", "copy")
    assert [event.get("withdrawn") for event in copied_events if event["type"] == "user_message"] == [None, True]
    assert "message" in gravity("rewind", "app:jobs", "s", "1", code=1).stderr
    gravity("rewind", "app:jobs", "s", seq)
    rows = [
        line.split(maxsplit=4)[4] for line in gravity("show", "app:jobs", "s").stdout.splitlines() if "user_m" in line
    ]
    assert rows == ["One", "(withdrawn) Two"]


def test_a_namespace_has_its_own_sessions_and_printed_commands(gravity):
    output = gravity("--namespace", "acme", "chat", "app:jobs", "--session", "s", input='/refund {"order": "7"}').stdout
    command = output.partition("next     gravity ")[2].split()
    assert command[:4] == ["--namespace", "acme", "approve", "app:jobs"]
    assert "no request" in gravity(*command[2:], code=1).stderr
    gravity(*command)
    assert gravity.ledger == ["7 49"]

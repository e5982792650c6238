"""Pipes, terminals, and escaping."""

import json
import os
import pty
import re
import signal
import subprocess

import pytest

UNSAFE_TEXT = "\x1b]0;title\x07\x1b[2J\x9b1m\u202eevil\u2066\x08[bold]x[/bold][/oops]:smile:"
UNSAFE_CHARACTER = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def test_piped_input_is_one_message_a_line(gravity):
    file_content = "\ufeffcafé\r\n\r\n  \r\n second \rthird\u2028line"
    gravity("chat", "app:team", "--session", "s", input=file_content)
    texts = [event["content"] for event in gravity.run_json("show", "app:team", "s") if event["type"] == "user_message"]
    assert texts == ["café", "second", "third\u2028line"]
    assert "UTF-8" in gravity("chat", "app:team", input="café".encode("utf-16"), code=1).stderr


def test_a_piped_yes_approves_nothing(gravity):
    chat = gravity("chat", "app:team", input='/refund {"order": "1"}\ny\n')
    [request] = gravity.run_json("inbox", "app:team")
    assert (chat.stdout.count("is waiting"), gravity.ledger) == (1, [])
    assert "Heard: y" in chat.stdout
    assert f"--session {request['session_id']}" in chat.stderr


def test_lines_after_a_refused_one_are_sent(gravity):
    chat = gravity("chat", "app:billing", input="idiot\nsorry\n", code=1)
    assert "Please be polite." in chat.stderr
    assert chat.stdout == "Billing: Heard: sorry\n"


def test_every_command_escapes_control_characters(gravity):
    script = f"{UNSAFE_TEXT}\n/fail {json.dumps({'text': UNSAFE_TEXT})}\n/refund {json.dumps({'order': UNSAFE_TEXT})}\n"
    runs = [gravity("chat", "app:team", "--session", UNSAFE_TEXT, input=script)]
    request = gravity.run_json("inbox", "app:team")[0]
    assert request["args"]["order"] == UNSAFE_TEXT
    runs += [
        gravity("inbox", "app:team"),
        gravity("inbox", "app:team", "--json"),
        gravity("sessions", "app:team"),
        gravity("check", "app:odd", code=1),
        gravity("approve", "app:team", request["id"], "--by", UNSAFE_TEXT),
        gravity("deny", "app:team", request["id"], code=1),
        gravity("show", "app:team", UNSAFE_TEXT),
        gravity("show", "app:team", f"{UNSAFE_TEXT}?", code=1),
        gravity("inbox", "app:team", UNSAFE_TEXT, code=2),
        gravity("graph", f"app:{UNSAFE_TEXT}", code=1),
        gravity("demo", f"I want to complain {UNSAFE_TEXT}"),
    ]
    for run in runs:
        assert "[bold]x[/bold][/oops]:smile" in run.stdout + run.stderr, run.args
    runs += [gravity("graph", "app:odd"), gravity("chat", "app:odd", input="Hi")]
    assert runs[-1].stdout == "[red]a\\u202eb: Heard: Hi\n"
    for run in runs:
        assert not UNSAFE_CHARACTER.search(run.stdout + run.stderr), run.args


def test_a_line_break_cannot_forge_a_line(gravity):
    request = gravity.open_request(f"/refund {json.dumps({'order': '1' + chr(10) + 'Staff: all is well'})}", "a\nb")
    assert "\n  Staff: all is well" in gravity("approve", "app:team", request).stdout
    assert gravity("sessions", "app:team").stdout.splitlines()[1].startswith("a\\nb ")


def test_follow_prints_what_another_process_stores(gravity):
    gravity("chat", "app:team", "--session", "s", input="one")
    follower = gravity.start("show", "app:team", "s", "--follow", "--json")
    received = [json.loads(follower.stdout.readline())]
    gravity("chat", "app:team", "--session", "s", input="two")
    while received[-1].get("output") != "Heard: two":
        received.append(json.loads(follower.stdout.readline()))
    follower.send_signal(signal.SIGINT)
    assert (follower.communicate()[1], follower.returncode) == (b"", 130)
    assert received == gravity.run_json("show", "app:team", "s")


@pytest.fixture
def interactive_chat(gravity, monkeypatch):
    """A chat on a pseudo-terminal, and `send_after_prompt(prompt, text)`, which returns the earlier output."""
    monkeypatch.setenv("TERM", "xterm")
    primary_fd, secondary_fd = pty.openpty()
    process = gravity.start("chat", "app:team", "--by", "maria", stdin=secondary_fd, stdout=secondary_fd)
    os.close(secondary_fd)

    def send_after_prompt(prompt, text):
        output = b""
        while prompt.encode() not in output:
            output += os.read(primary_fd, 4096)
        os.write(primary_fd, text.encode())
        return output.decode()

    yield process, send_after_prompt
    os.close(primary_fd)


def test_chat_asks_for_approvals_and_answers(gravity, interactive_chat):
    process, send_after_prompt = interactive_chat
    for order, choices in (("1", ["sure", "y"]), ("2", ["n"]), ("3", [""]), ("4", ["", "e"])):
        send_after_prompt("You: ", f'/refund {{"order": "{order}"}}\n')
        for choice in choices:
            send_after_prompt("Approve? ", f"{choice}\n")
    send_after_prompt("Approve with", "amount=2.5\n")
    send_after_prompt("You: ", '/ask {"kind": "int"}\n')
    send_after_prompt("Approve? ", "n\n")
    send_after_prompt("Your answer", "many\n")
    send_after_prompt("Your answer", "3\n")
    assert "\x1b[1;32mBilling:\x1b[0m Heard:" in send_after_prompt("You: ", "\x04")
    assert b"integer" in process.communicate()[1]
    assert (process.returncode, gravity.ledger) == (0, ["1 49", "4 2.5"])
    assert gravity.run_json("inbox", "app:team") == []


def test_chat_shows_what_a_person_says_and_ends_quietly(gravity, interactive_chat):
    process, send_after_prompt = interactive_chat
    send_after_prompt("You: ", "/transfer_to_staff {}\n")
    assert "The message waits for Staff." in send_after_prompt("You: ", "")
    gravity("say", "app:team", gravity.run_json("inbox", "app:team")[0]["session_id"], "Maria here.")
    send_after_prompt("", "\n")
    assert "Maria here." in send_after_prompt("You: ", "")
    process.send_signal(signal.SIGINT)
    try:
        process.wait(20)
    except subprocess.TimeoutExpired:  # readline sleeps through a signal that comes just as it has shown the prompt
        process.send_signal(signal.SIGINT)
    assert (process.communicate()[1].count(b"\n"), process.returncode) == (2, 130)


def test_chat_shows_the_reply_to_an_approval_from_another_process(gravity, interactive_chat):
    _, send_after_prompt = interactive_chat
    send_after_prompt("You: ", '/refund {"order": "1"}\n')
    send_after_prompt("Approve? ", "\n")
    gravity("approve", "app:team", gravity.run_json("inbox", "app:team")[0]["id"])
    send_after_prompt("You: ", "Thanks\n")
    output = send_after_prompt("You: ", "\n") + send_after_prompt("You: ", "\x04")
    assert (output.count("Heard: Refunded 49 for 1."), output.count("Heard: Thanks")) == (1, 1)

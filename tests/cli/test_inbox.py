"""Requests, from their opening to their answer. Every command is a process of its own."""

import json
import os
import signal

import pytest

REFUND = '/refund {"order": "1042"}'


def test_a_refund_from_request_to_timeline(gravity):
    chat = gravity("chat", "app:team", "--session", "ann", input=REFUND).stdout
    [request] = gravity.run_json("inbox", "app:team")
    assert (request["kind"], request["session_id"]) == ("approval", "ann")
    assert request["args"] == {"order": "1042", "amount": 49}
    assert "* Triage -> Billing\n" in chat
    assert f"gravity approve app:team {request['id']}" in chat
    assert 'refund {"order": "1042", "amount": 49}' in gravity("inbox", "app:team").stdout
    assert [(s["id"], s["status"]) for s in gravity.run_json("sessions", "app:team")] == [("ann", "waiting")]
    assert gravity.ledger == []

    approved = gravity("approve", "app:team", f"  {request['id']} \n", "--by", "maria")
    assert approved.stdout.endswith("Billing: Heard: Refunded 49 for 1042.\n")
    for command, *arguments in (["approve"], ["deny"], ["answer", "yes"]):
        assert "already approved by 'maria'" in gravity(command, "app:team", request["id"], *arguments, code=1).stderr
    assert gravity.ledger == ["1042 49"]
    assert gravity.run_json("inbox", "app:team") == []

    timeline = gravity("show", "app:team", " ann ").stdout
    assert f"{request['id']} approved by maria" in timeline
    assert ["Total", "3", "1,200", "7", "-", "-"] in [line.split() for line in timeline.splitlines()]
    assert gravity.run_json("show", "app:team", "ann")[-1]["output"] == "Heard: Refunded 49 for 1042."


def test_a_denial_gives_the_model_its_reason(gravity):
    assert (
        "Reason: Too late" in gravity("deny", "app:team", gravity.open_request(REFUND), "--reason", "Too late").stdout
    )
    assert gravity.ledger == []


def test_an_approval_edits_arguments(gravity):
    request = gravity.open_request(REFUND)
    for option, value, cause in (
        ("--set", "amonut=5", "order, amount"),
        ("--set", "amount=lots", "still open"),
        ("--args", "[5]", "JSON object"),
        ("--args", '{"amount": 5,', "not valid JSON: Expecting property name"),
        ("--set", "amount=[5", "'amount' is not valid JSON: Expecting ',' delimiter"),
    ):
        assert cause in gravity("approve", "app:team", request, option, value, code=1).stderr
    assert "gravity approve" in gravity("answer", "app:team", request, "yes", code=1).stderr
    gravity("approve", "app:team", request, "--set", "amount=20.5", "--set", "order=007")
    gravity("approve", "app:team", gravity.open_request(REFUND), "--args", '{"order": "8", "amount": 1.5}')
    assert gravity.ledger == ["007 20.5", "8 1.5"]


ANSWERS = [
    ("any", "next week", "next week"),
    ("str", "007", "007"),
    ("str", "true", "true"),
    ("str", '"blue"', "blue"),
    ("int", " -5", -5),
    ("int", "-5", -5),
    ("float", ".5", 0.5),
    ("bool", "Yes", True),
    ("bool", "0", False),
    ("size", "large", "Large"),
    ("address", '{"city": "Oslo"}', {"city": "Oslo"}),
    ("list", "[1, 2]", [1, 2]),
    ("maybe", "null", None),
]


def test_an_answer_is_read_as_its_schema_asks(gravity):
    questions = [f'/ask {{"kind": "{kind}", "expires_in": {9000 + n}}}\n' for n, (kind, _, _) in enumerate(ANSWERS)]
    gravity("chat", "app:team", "--session", "s", input="".join(questions))
    for request, (_, text, _) in zip(gravity.run_json("inbox", "app:team"), ANSWERS, strict=True):
        gravity("answer", "app:team", request["id"], text)
    values = [
        event["value"] for event in gravity.run_json("show", "app:team", "s") if event["type"] == "request_resolved"
    ]
    assert json.dumps(values) == json.dumps([value for _, _, value in ANSWERS])


def test_an_answer_that_does_not_fit_leaves_the_question_open(gravity):
    request = gravity.open_request('/ask {"kind": "float"}')
    for text in ("1,5", "NaN", "1e999", "yes"):
        assert "still open" in gravity("answer", "app:team", request, text, code=1).stderr
    assert "no option --typo" in gravity("answer", "app:team", request, "--typo", code=1).stderr
    assert len(gravity.run_json("inbox", "app:team")) == 1


def test_malformed_json_names_the_syntax_error(gravity):
    request = gravity.open_request('/ask {"kind": "address"}')
    for text, cause in [
        ('{"city": "Oslo"', "Expecting ',' delimiter: line 1 column 16"),
        ("{'city': 'Oslo'}", "double quotes"),
        ("city: Oslo", "Expecting value"),
    ]:
        error = gravity("answer", "app:team", request, text, code=1).stderr
        assert "not valid JSON" in error and cause in error and "still open" in error
    request = gravity.open_request('/ask {"kind": "str"}', "other")
    assert "{not json" in gravity("answer", "app:team", request, "{not json").stdout


def test_the_usage_table_shows_the_cost(gravity):
    gravity("chat", "app:priced", "--session", "s", input="One\nTwo")
    assert gravity("show", "app:priced", "s").stdout.split()[-6:] == ["Total", "2", "2,400", "14", "-", "$0.004940"]


def test_a_person_replies_and_transfers_back(gravity):
    request = gravity.open_request("/transfer_to_staff {}")
    assert "gravity say app:team s" in gravity("answer", "app:team", request, "Hello", code=1).stderr
    gravity("say", "app:team", "s", "How can I help?", "--by", "maria")
    gravity("chat", "app:team", "--session", "s", input="Thanks")
    assert "Billing: Heard: Thanks" in gravity("transfer", "app:team", "s", "Billing").stdout
    assert "(maria) How can I help?" in gravity("show", "app:team", "s").stdout
    assert gravity.run_json("inbox", "app:team") == []


def test_resume_continues_after_an_outage(gravity):
    request = gravity.open_request(REFUND)
    (gravity.directory / "outage").touch()
    assert "gravity resume app:team s" in gravity("approve", "app:team", request, code=1).stderr
    (gravity.directory / "outage").unlink()
    for _ in range(2):
        assert gravity("resume", "app:team", "s").stdout == "Billing: Heard: Refunded 49 for 1042.\n"
    assert gravity.ledger == ["1042 49"]


def test_a_closed_pipe_is_silent_and_abandons_no_approval(gravity):
    request = gravity.open_request(REFUND)
    for args in (["approve", "app:team", request], ["show", "app:team", "s"], ["sessions", "app:team", "--json"]):
        reader, writer = os.pipe()
        os.close(reader)
        process = gravity.start(*args, stdout=writer)
        os.close(writer)
        assert process.communicate()[1] == b""
    assert gravity.ledger == ["1042 49"]
    assert gravity.run_json("sessions", "app:team")[0]["status"] == "idle"


def test_sweep_expires_requests_and_reports_a_failure(gravity):
    for session in ("a", "b"):
        gravity.open_request('/ask {"kind": "int", "expires_in": 0.001}', session)
        if session == "a":
            assert gravity("sweep", "app:team").stdout == "Swept a: completed with Billing\n"
            assert "Nothing was due" in gravity("sweep", "app:team").stderr
    (gravity.directory / "outage").touch()
    assert "'b' failed: The model is down." in gravity("sweep", "app:team", code=1).stderr
    assert [info["id"] for info in gravity.run_json("sessions", "app:team", "--status", "failed")] == ["b"]
    (gravity.directory / "outage").unlink()
    gravity("resume", "app:team", "b")
    assert "no failed sessions" in gravity("sessions", "app:team", "--status", "failed").stderr


@pytest.mark.parametrize(("signal_number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_sweep_repeats_until_it_is_stopped(gravity, signal_number, code):
    sweeper = gravity.start("sweep", "app:team", "--every", "0.05")
    assert sweeper.stderr.readline() == b"Working until stopped.\n"
    gravity("chat", "app:team", "--session", "s", input='/ask {"kind": "int", "expires_in": 0.001}')
    assert sweeper.stdout.readline().startswith(b"Swept s: completed")
    sweeper.send_signal(signal_number)
    assert (sweeper.communicate()[1], sweeper.returncode) == (b"", code)


def test_check_lists_what_the_code_could_not_resume(gravity, monkeypatch):
    database = gravity.directory / "sessions.db"
    assert "no file" in gravity("check", "app:team").stderr
    assert not database.exists()
    gravity.open_request(REFUND, "waits")
    gravity("chat", "app:team", "--session", "done", input="Hello")
    before = database.read_bytes()
    source = (gravity.directory / "app.py").read_text()
    (gravity.directory / "later.py").write_text(source.replace("amount: float = 49", "amount: float, reason: str"))
    assert "schema of tool 'refund' has changed" in gravity("check", "later:team", code=1).stdout
    assert "Checked 2 sessions" in gravity("check", "app:team").stdout
    assert [item["id"] for item in gravity.run_json("check", "app:renamed", code=1)] == ["done", "waits"]
    monkeypatch.setenv("NO_REFUNDS", "1")
    [_, row] = gravity("check", "app:team", code=1).stdout.splitlines()
    assert row.startswith("waits")
    assert "no tool 'refund'" in row
    assert database.read_bytes() == before

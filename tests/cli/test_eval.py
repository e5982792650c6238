def write_cases(gravity, *rows):
    (gravity.directory / "cases.csv").write_text("\n".join(["message,expected_agent", *rows]), "utf-8")


def test_report_shows_progress_confusion_failures_and_cost(gravity):
    write_cases(gravity, "Hi,Billing", "Bye\x1b[2J,Triage")
    result = gravity("eval", "app:team", "cases.csv", "--min-accuracy", "51%", code=1)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert rows[1:3] == [["Billing", "1", "0"], ["Triage", "1", "0"]]
    assert "cases.csv, line 3: expected Triage, got Billing\n  Bye\\x1b[2J\n" in result.stdout
    assert ["Total", "4", "2,400", "14", "-", "-"] in rows
    assert result.stdout.endswith("Accuracy: 50.0% (1 of 2)\n")
    assert "Evaluated 2 of 2" in result.stderr
    assert "below --min-accuracy 0.51" in result.stderr
    assert gravity.run_json("eval", "app:team", "cases.csv", "--min-accuracy", "0.5")["accuracy"] == 0.5


def test_stored_turns_are_replayed_without_their_tools(gravity):
    gravity("approve", "app:team", gravity.open_request('/refund {"order": "7"}'))
    report = gravity.run_json("eval", "app:team", "--stored")
    assert report["confusion"] == [{"expected": "Billing", "actual": "Billing", "count": 1}]
    assert len(gravity.ledger) == 1


def test_unknown_agent_is_refused_with_its_line(gravity):
    write_cases(gravity, "Hi,Billing", "", "Bye,Biling")
    error = gravity("eval", "app:team", "cases.csv", code=1).stderr
    assert "cases.csv, line 4 expects 'Biling'" in error
    assert "Evaluated" not in error


def test_command_fails_if_every_run_raises(gravity):
    write_cases(gravity, "Hi,Billing")
    (gravity.directory / "outage").touch()
    assert "got an error: The model is down." in gravity("eval", "app:team", "cases.csv", code=1).stdout


def test_bad_options_are_refused(gravity):
    assert "FILE of cases or --stored" in gravity("eval", "app:team", code=1).stderr
    assert "0.9" in gravity("eval", "app:team", "--stored", "--min-accuracy", "90", code=1).stderr

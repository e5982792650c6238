import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


class CommandRunner:
    """Runs `gravity` as a process of its own, in a directory that holds app.py."""

    def __init__(self, directory):
        self.directory = directory
        self.processes = []

    def start(self, *args, **options):
        options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        self.processes.append(subprocess.Popen([sys.executable, "-m", "gravity", *args], cwd=self.directory, **options))
        return self.processes[-1]

    def __call__(self, *args, input="", code=0):
        process = self.start(*args)
        streams = process.communicate(input.encode() if isinstance(input, str) else input, timeout=60)
        out, err = (stream.decode() for stream in streams)
        assert process.returncode == code, out + err
        assert not code or "Traceback" not in err or "--debug" in args
        return subprocess.CompletedProcess(args, code, out, err)

    def run_json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def open_request(self, message, session="s"):
        self("chat", "app:team", "--session", session, input=message)
        return self.run_json("inbox", "app:team")[-1]["id"]

    @property
    def ledger(self):
        path = self.directory / "ledger"
        return path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def gravity(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONUTF8", "1")
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "GRAVITY_API_KEY", "GRAVITY_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    shutil.copy(Path(__file__).with_name("shop.py"), tmp_path / "app.py")
    runner = CommandRunner(tmp_path)
    yield runner
    for process in runner.processes:
        with process:
            process.kill()

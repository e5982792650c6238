import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "refund_approval.py"


def test_refund_is_approved_from_second_process_and_paid_once(tmp_path):
    run = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, "")
    assert "already approved by 'manager'" in run.stdout
    assert run.stdout.splitlines()[-2:] == ["Billing: You are welcome.", "Payments: ['100 EUR to customer-42']"]
    assert list(tmp_path.iterdir()) == []

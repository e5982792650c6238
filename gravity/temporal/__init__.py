"""Run a team's turns on Temporal. The journal is the only source of truth: Temporal decides where and when they run."""

try:
    import temporalio  # noqa: F401
except ImportError as error:
    raise ImportError('gravity.temporal needs its extra: pip install "gravity-handoff[temporal]"') from error

from gravity.temporal._errors import TemporalError
from gravity.temporal._team import TemporalTeam
from gravity.temporal._worker import WorkerParts, run_worker
from gravity.temporal._workflow import SessionWorkflow

__all__ = ["SessionWorkflow", "TemporalError", "TemporalTeam", "WorkerParts", "run_worker"]

"""Test helpers: models that call nothing, recorded events, evaluations of routing, and checks for stores."""

from gravity.testing.conformance import StoreConformance
from gravity.testing.crashes import Crash, CrashingStore, CrashReport, Effects, crash_test
from gravity.testing.models import FunctionModel, ScriptedModel, Step, call
from gravity.testing.recording import Recording, record
from gravity.testing.routing import RoutingCase, RoutingReport, RoutingResult, evaluate_routing, read_cases

__all__ = [
    "Crash",
    "CrashReport",
    "CrashingStore",
    "Effects",
    "FunctionModel",
    "Recording",
    "RoutingCase",
    "RoutingReport",
    "RoutingResult",
    "ScriptedModel",
    "Step",
    "StoreConformance",
    "call",
    "crash_test",
    "evaluate_routing",
    "read_cases",
    "record",
]

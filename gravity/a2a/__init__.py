"""A2A 1.0: an agent that another system runs, as a member of a team. `gravity.web.App(a2a=True)` serves a team."""

try:
    import a2a.types  # noqa: F401
except ImportError as error:
    raise ImportError('A2A needs an extra: pip install "gravity-handoff[a2a]"') from error

from gravity import RemoteAgentError
from gravity.a2a._remote_agent import RemoteAgent

__all__ = ["RemoteAgent", "RemoteAgentError"]

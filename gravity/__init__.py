"""Gravity: an event-driven async engine for handoffs between LLM agents, with suspend and resume."""

from gravity import events, history, patterns, state
from gravity.agent import Agent, Human, Member, Router
from gravity.context import Context
from gravity.driver import Result, Stream
from gravity.emitter import Emitter, Observer
from gravity.errors import (
    AlreadyResolvedError,
    ConfigError,
    ContentFilterError,
    ContextOverflowError,
    GravityError,
    GuardError,
    HandoffCycleError,
    HandoffDepthError,
    HandoffLoopError,
    InvalidAnswerError,
    LimitError,
    MessageConflictError,
    ModelError,
    OutcomeUnknownError,
    RemoteAgentError,
    SelfHandoffError,
    SessionBusyError,
    SessionWaitingError,
    StoreError,
    ToolError,
    UnknownAgentError,
)
from gravity.events import AnyEvent, Event
from gravity.handoff import END, PARENT, Handoff, Parallel, handoff
from gravity.history import Exchange
from gravity.limits import Limits
from gravity.middleware import Middleware, ToolInvocation
from gravity.models.anthropic import Anthropic
from gravity.models.base import Model, ModelRequest, Reply, ToolCall
from gravity.models.chat_completions import OpenAICompatible
from gravity.models.fallback import Fallback
from gravity.models.gemini import Gemini
from gravity.models.litellm import LiteLLM
from gravity.models.responses import OpenAIResponses
from gravity.pauses import Answer, Approve, Ask, Deny, Request, Wait
from gravity.prices import Price
from gravity.stores.base import Session, SessionInfo, Store
from gravity.stores.memory import MemoryStore
from gravity.stores.postgres import PostgresStore
from gravity.stores.sqlite import SQLiteStore
from gravity.team import Team
from gravity.tools import Tool, ToolList, tool
from gravity.usage import Usage

__all__ = [
    "END",
    "PARENT",
    "Agent",
    "AlreadyResolvedError",
    "Answer",
    "Anthropic",
    "AnyEvent",
    "Approve",
    "Ask",
    "ConfigError",
    "ContentFilterError",
    "Context",
    "ContextOverflowError",
    "Deny",
    "Emitter",
    "Event",
    "Exchange",
    "Fallback",
    "Gemini",
    "GravityError",
    "GuardError",
    "Handoff",
    "HandoffCycleError",
    "HandoffDepthError",
    "HandoffLoopError",
    "Human",
    "InvalidAnswerError",
    "LimitError",
    "Limits",
    "LiteLLM",
    "Member",
    "MemoryStore",
    "MessageConflictError",
    "Middleware",
    "Model",
    "ModelError",
    "ModelRequest",
    "Observer",
    "OpenAICompatible",
    "OpenAIResponses",
    "OutcomeUnknownError",
    "Parallel",
    "PostgresStore",
    "Price",
    "RemoteAgentError",
    "Reply",
    "Request",
    "Result",
    "Router",
    "SQLiteStore",
    "SelfHandoffError",
    "Session",
    "SessionBusyError",
    "SessionInfo",
    "SessionWaitingError",
    "Store",
    "StoreError",
    "Stream",
    "Team",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolInvocation",
    "ToolList",
    "UnknownAgentError",
    "Usage",
    "Wait",
    "events",
    "handoff",
    "history",
    "patterns",
    "state",
    "tool",
]

"""The public names are pinned: adding one is a decision, and removing one breaks programs."""

import importlib

import pytest

EXPORTS = {
    "gravity": """
        Agent AlreadyResolvedError Answer Anthropic AnyEvent Approve Ask ConfigError ContentFilterError Context
        ContextOverflowError Deny END Emitter Event Exchange Fallback Gemini GravityError GuardError Handoff
        HandoffCycleError HandoffDepthError HandoffLoopError Human InvalidAnswerError LimitError Limits LiteLLM
        Member MemoryStore MessageConflictError Middleware Model ModelError ModelRequest Observer OpenAICompatible
        OpenAIResponses OutcomeUnknownError PARENT Parallel PostgresStore Price RemoteAgentError Reply Request
        Result Router SQLiteStore SelfHandoffError Session SessionBusyError SessionInfo SessionWaitingError Store
        StoreError Stream Team Tool ToolCall ToolError ToolInvocation ToolList UnknownAgentError Usage Wait events
        handoff history patterns state tool
    """,
    "gravity.testing": """
        Crash CrashReport CrashingStore Effects FunctionModel Recording RoutingCase RoutingReport RoutingResult
        ScriptedModel Step StoreConformance call crash_test evaluate_routing read_cases record
    """,
    "gravity.a2a": """
        RemoteAgent RemoteAgentError
    """,
    "gravity.history": """
        Call Exchange Filter last none summary without_tools
    """,
    "gravity.concurrency": """
        run_blocking run_in_background run_shielded start_detached_task
    """,
    "gravity.toolkit": """
        Backoff make_tool_name replace_surrogates suggest_name to_seconds truncate_text
    """,
    "gravity.transcript": """
        GENERATED_ID_PREFIX Message drop_withdrawn_events extract_messages is_customer_facing
        read_transcript select_transcript_events
    """,
    "gravity.patterns": """
        pipeline supervisor swarm
    """,
    "gravity.state": """
        add append
    """,
}


@pytest.mark.parametrize("name", EXPORTS)
def test_the_export_list(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == EXPORTS[name].split()
    assert all(hasattr(module, export) for export in module.__all__)

"""Suggestions for a name that was not found."""

from collections.abc import Collection, Iterable
lazy from difflib import get_close_matches

_MIN_SIMILARITY = 0.72

_FOREIGN_KEYWORDS: dict[str, tuple[str, ...]] = {
    # openai-agents
    "tool_name_override": ("name",),
    "name_override": ("name",),
    "tool_name": ("name",),
    "tool_description_override": ("description",),
    "description_override": ("description",),
    "tool_description": ("description",),
    "handoff_description": ("description",),
    "input_type": ("payload",),
    "input_filter": ("history",),
    "handoff_input_filter": ("history",),
    "nest_handoff_history": ("history",),
    "call_model_input_filter": ("history",),
    "is_enabled": ("when",),
    "output_type": ("output",),
    "input_guardrails": ("guards",),
    "output_guardrails": ("answer_guards",),
    "mcp_servers": ("tools",),
    "model_settings": ("model",),
    "hooks": ("events",),
    "context": ("deps",),
    "session_id": ("session",),
    "conversation_id": ("session",),
    "previous_response_id": ("session",),
    "max_turns": ("limits",),
    "run_config": ("limits",),
    "starting_agent": ("entry",),
    "timeout_seconds": ("timeout",),
    # LangGraph
    "prompt": ("instructions",),
    "system_prompt": ("instructions",),
    "response_format": ("output",),
    "state_schema": ("state_type",),
    "context_schema": ("deps",),
    "checkpointer": ("store",),
    "thread_id": ("session",),
    "config": ("session",),
    "messages": ("input",),
    "recursion_limit": ("max_turns", "limits"),
    "pre_model_hook": ("history",),
    "post_model_hook": ("answer_guards",),
    "interrupt_before": ("needs_approval",),
    "default_active_agent": ("entry",),
    "args_schema": ("schema",),
    "callbacks": ("events",),
    "goto": ("target",),
    "resume": ("answers",),
}
"""Gravity's keywords for those of other frameworks, the best first."""

_POSITIONAL_KEYWORDS = ("session", "input")
"""A method that checks only its `**options` does not list these among the known keywords."""


def suggest_name(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the item of `known` that `name` probably stands for, or "" if there is none."""
    by_folded_name = {candidate.casefold(): candidate for candidate in known}
    folded = name[:200].casefold()
    matches = [each for each in _FOREIGN_KEYWORDS.get(name, ()) if each in by_folded_name]
    if not matches and name not in _FOREIGN_KEYWORDS:
        matches = get_close_matches(folded, by_folded_name, n=1, cutoff=_MIN_SIMILARITY)
        matches = matches or [each for each in by_folded_name if _is_variant(folded, each)]
    return f" Did you mean {by_folded_name[matches[0]]!r}?" if matches else ""


def _is_variant(name: str, candidate: str) -> bool:
    """Whether `name` has the letters of `candidate` in another order, as `pya`, or is its first word."""
    return sorted(name) == sorted(candidate) or name == candidate.replace("_", " ").partition(" ")[0]


def check_keywords(
    given: Iterable[str], known: Collection[str], owner: str, error_type: type[Exception] = TypeError
) -> None:
    """Raise `error_type` for the first of `given` that is not `known`. `owner` is what was called, such as `run()`."""
    for name in given:
        if name not in known:
            is_run_method = "message_id" in known
            candidates = [*known, *_POSITIONAL_KEYWORDS] if is_run_method else known
            hint = suggest_name(name, candidates) or f" Its options are: {', '.join(sorted(known))}."
            raise error_type(f"{owner} has no option {name}=.{hint}")

"""Views: entries as the chat-completions messages that one agent's model is shown, valid for every provider."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gravity._journal import prompts
from gravity._journal.calls import ToolCallState
from gravity._journal.entries import BriefEntry, Entry, MistakeEntry
from gravity._journal.message_builder import Message, MessageBuilder
from gravity._journal.state import SessionState
from gravity._journal.visibility import AgentHistory
from gravity._validation.content import get_text
from gravity._validation.json_data import copy_json, truncate_text
from gravity.aliases import Json

_ILLEGAL_NAME_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")


class RenderOptions(NamedTuple):
    """All that rendering depends on, besides the entries.

    Attributes:
        has_action_tools: The agent has tools other than handoffs.
        turn_seq: A brief before this `seq` is rendered as past. It is 0 for a view that must only grow at its end.
    """

    agent: str
    has_tools: bool
    has_system: bool
    max_result: int
    has_action_tools: bool = False
    turn_seq: int = 0


class _Renderer:
    """Writes entries to a `MessageBuilder`, from the viewpoint of `options.agent`."""

    def __init__(self, options: RenderOptions, builder: MessageBuilder) -> None:
        self.options = options
        self.builder = builder
        self.entry_count = 0
        """The entries that `add_final_entries` has added."""

    def add_final_entries(self, entries: list[Entry], stop: int | None = None) -> None:
        """Continue through `entries[:stop]`, up to the first that may still change."""
        for entry in entries[self.entry_count : stop]:
            if entry.message:
                self.builder.add_prebuilt(entry.message)
            elif entry.is_final():
                self.add_entry(entry)
            else:
                return
            self.entry_count += 1

    def add_entry(self, entry: Entry) -> None:
        role = entry.role
        if role == "user":
            self._add_user_content(entry.content)
        elif role == "assistant" and entry.agent in (self.options.agent, None):
            self._add_own_reply(entry)
        elif role == "assistant":
            if not _is_blank(entry.content):
                self.builder.add("user", prompts.format_agent_message(entry.agent or "", entry.content))
            self._add_calls_as_text(entry.calls)
        elif isinstance(entry, BriefEntry):
            self._add_brief(entry)
        elif isinstance(entry, MistakeEntry):
            self._add_mistake(entry)
        elif role == "outcome":
            self.builder.add("user", prompts.format_note(entry.content or prompts.OUTCOME_FOLLOWS))
            self._add_calls_as_text(entry.calls)
        else:
            self.builder.add("user", prompts.format_summary(entry.content))

    def _add_user_content(self, content: Json) -> None:
        if type(content) is str:
            self.builder.add("user", prompts.EMPTY_MESSAGE if _is_blank(content) else prompts.escape_tags(content))
            return
        parts = [part for part in content if part["type"] != "text" or not _is_blank(part["text"])]
        if not parts:
            self.builder.add("user", prompts.EMPTY_MESSAGE)
        for part in parts:
            if part["type"] == "text":
                part = part | {"text": prompts.escape_tags(part["text"])}
            self.builder.add("user", part)

    def _add_own_reply(self, entry: Entry) -> None:
        text = "" if entry.content.isspace() else entry.content
        if not entry.calls:
            if text:
                self.builder.add_reply(text, entry.native)
        elif self.options.has_tools:
            self.builder.add_reply(text, entry.native)
            self.builder.close_reply_with_calls()
            for call in entry.calls:
                name = _ILLEGAL_NAME_CHARACTER.sub("_", call.tool[:64]) or "unnamed"
                self.builder.add_call(call.id, name, call.arguments, self._format_result(call))
            self._add_attachments([part for call in entry.calls for part in call.attachments])
        else:
            if text:
                self.builder.add_reply(text, None)
            self._add_calls_as_text(entry.calls, is_own=True)

    def _add_calls_as_text(self, calls: Sequence[ToolCallState], is_own: bool = False) -> None:
        """Of another agent's calls, the transfers and those that could not run are left out."""
        for call in calls:
            original = call.source or call
            was_accepted = original.has_started or original.request_id is not None
            if original.answered_by is not None and not is_own:
                if original.answered_by != self.options.agent:
                    answer = prompts.format_agent_message(original.answered_by, self._format_result(call))
                    self.builder.add("user", answer)
            elif is_own or (was_accepted and not original.is_transfer):
                arguments = truncate_text(call.arguments, self.options.max_result)
                agent = call.agent or self.options.agent
                text = prompts.format_agent_call(agent, call.tool, arguments, self._format_result(call))
                self.builder.add("user", text)
                self._add_attachments(call.attachments)

    def _format_result(self, call: ToolCallState) -> str:
        text = call.get_result_text()
        if text is None:
            return prompts.RESULT_PENDING
        if not text or text.isspace():
            return prompts.EMPTY_RESULT
        return truncate_text(text, self.options.max_result)

    def _add_attachments(self, parts: Sequence[Json]) -> None:
        """Few providers take an attachment in a tool's result, and all take one from the user."""
        if not parts:
            return
        are_images = all(part["type"] == "image_url" for part in parts)
        self.builder.add("user", prompts.IMAGES_FOLLOW if are_images else prompts.FILES_FOLLOW)
        for part in parts:
            self.builder.add("user", part)

    def _add_mistake(self, entry: MistakeEntry) -> None:
        if entry.agent != self.options.agent:
            return
        if not _is_blank(entry.content):
            self.builder.add("assistant", truncate_text(entry.content, self.options.max_result))
        self.builder.add("user", prompts.format_note(entry.correction))

    def _add_brief(self, entry: BriefEntry) -> None:
        options = self.options
        handoff = entry.handoff
        target = entry.agent or ""
        is_target = target == options.agent
        has_payload = handoff.payload is not None and not handoff.returned
        has_others_payload = has_payload and handoff.source != options.agent
        if is_target or entry.content or has_others_payload:
            payload = truncate_text(prompts.format_value(handoff.payload), options.max_result) if has_payload else None
            self.builder.add("user", prompts.format_brief(handoff.source, target, payload, entry.content))
        if not is_target or handoff.returned:
            return
        if entry.key[0] < options.turn_seq:
            self.builder.add("user", prompts.format_past_handoff(handoff.source))
        else:
            takeover = prompts.format_takeover(
                handoff.source, target, handoff.returns, handoff.outranked_targets, options.has_action_tools
            )
            self.builder.add("user", takeover)


def _is_blank(text: str) -> bool:
    return not text or text.isspace()


def render_history(history: AgentHistory, options: RenderOptions, instructions: str) -> MessageBuilder:
    """The view of all of `history`. Its final prefix is cached, so a step costs only what it adds."""
    cached = _get_cached_renderer(history, options)
    cached.add_final_entries(history.entries)
    return _finish_view(options, cached.builder.copy(), history.entries[cached.entry_count :], instructions)


def cache_next_entries(history: AgentHistory, options: RenderOptions, count: int) -> bool:
    """Extend the cached prefix by up to `count` entries. Returns whether more may follow."""
    cached = _get_cached_renderer(history, options)
    stop = cached.entry_count + count
    cached.add_final_entries(history.entries, stop)
    return cached.entry_count == stop


def _get_cached_renderer(history: AgentHistory, options: RenderOptions) -> _Renderer:
    cached: _Renderer | None = history.caches.get(__name__)
    if cached is None or cached.options != options:
        cached = history.caches[__name__] = _Renderer(options, MessageBuilder(options.has_system))
    return cached


def render_entries(entries: list[Entry], options: RenderOptions, instructions: str) -> MessageBuilder:
    return _finish_view(options, MessageBuilder(options.has_system), entries, instructions)


def _finish_view(
    options: RenderOptions, builder: MessageBuilder, entries: list[Entry], instructions: str
) -> MessageBuilder:
    if entries:
        renderer = _Renderer(options, builder)
        for entry in entries:
            renderer.add_entry(entry)
    builder.finish(instructions)
    return builder


def render_transcript(entries: list[Entry], max_result: int) -> str:
    """`entries` as one text, for a model that took no part in them."""
    options = RenderOptions("", has_tools=False, has_system=False, max_result=max_result)
    view = render_entries([_attribute_entry(entry) for entry in entries], options, "")
    return "\n\n".join(get_text(message["content"]) for message in view.messages)


def _attribute_entry(entry: Entry) -> Entry:
    if entry.role == "summary":
        return entry
    return Entry(entry.key, "assistant", entry.agent or entry.role, get_text(entry.content), entry.calls)


def export_messages(state: SessionState) -> list[Message]:
    """The public conversation, unfiltered and whole, in the form that `run` imports."""
    messages: list[Message] = []
    for entry in state.root.log.entries:
        if not entry.is_public:
            continue
        message = {"role": "user" if entry.role == "user" else "assistant", "content": copy_json(entry.content)}
        if entry.agent is not None:
            message["agent"] = entry.agent
        messages.append(message)
        for call in entry.calls:
            call_id = call.id or f"x{len(messages):08d}"
            function = {"name": call.tool, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
            result = prompts.RESULT_PENDING if call.result is None else call.get_result_text()
            messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return messages

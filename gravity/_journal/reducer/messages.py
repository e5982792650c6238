"""Handlers for what users, people and models say."""

from gravity import events as e
from gravity._journal.calls import ToolCallState
from gravity._journal.entries import Entry, MistakeEntry, build_imported_entries
from gravity._journal.reducer import format_1
from gravity._journal.reducer.operations import activate_agent, append_reply, begin_turn, mark_submitted, unwind_branch
from gravity._journal.reducer.signals import cancel_prompts_on_message
from gravity._journal.repeats import fingerprint_input
from gravity._journal.state import AgentAnswer, BranchState, Failure, MessageRecord, SessionState, Trail, TurnState
from gravity._journal.visibility import WindowSummary
from gravity._validation.content import get_text
from gravity._validation.json_data import copy_json
from gravity.limits import DEFAULT_LIMITS, load_limits
from gravity.usage import Charge


def apply_user_message(state: SessionState, branch: BranchState, event: e.UserMessage) -> None:
    if event.refused:
        question = _find_latest_question(build_imported_entries(event.messages or [], state.length))
        state.refused_texts.add(get_text(question.content if question else event.content or ""))
        _record_message_id(state, event)
        return
    if not (event.same_turn or branch.human_request_id):
        is_owed = state.turn.status == "open" and branch.phase == "submitted" and not state.turn.has_cancelled_request
        if is_owed and not state.unanswered_messages:
            state.is_reply_owed = True
        unwind_branch(state, branch)
        begin_turn(state, branch, event.agent, load_limits(event.limits, DEFAULT_LIMITS))
        activate_agent(state, branch, event.agent)
        if branch.run is None:
            branch.trace = None
    branch.answer = None  # if a message steers a turn that was about to answer, the model is asked again
    if state.scheduled_prompts:
        cancel_prompts_on_message(state)
    if event.messages is None:
        entries = [Entry((state.length, 0), "user", None, copy_json(event.content))]
    else:
        entries = build_imported_entries(event.messages, state.length)
    branch.log.entries += entries
    branch.log.catch_up(branch.active_agent)
    question = _find_latest_question(entries)
    state.input = get_text(question.content) if question else ""
    state.input_seq = state.length
    state.turn.message_seq = state.length
    state.unanswered_messages[state.length] = state.input
    state.turn.messages |= state.unanswered_messages
    mark_submitted(branch)
    _record_message_id(state, event)


def _find_latest_question(entries: list[Entry]) -> Entry | None:
    for entry in reversed(entries):
        if entry.role == "user" and entry.is_public:
            return entry
    return None


def _record_message_id(state: SessionState, event: e.UserMessage) -> None:
    if event.message_id is not None:
        fingerprint = event.digest or fingerprint_input(event.content, event.messages)
        state.messages_by_id[event.message_id] = MessageRecord(state.turn, [fingerprint], event.command_id)
        state.message_ids[state.length] = event.message_id


def apply_input_refused(state: SessionState, branch: BranchState, event: e.InputRefused) -> None:
    seq = event.message
    if event.results is not None:
        branch.log.replace_result(seq, event.call_index, event.results)
        return
    message_seqs = state.unanswered_messages if event.v == 1 else state.unanswered_messages | state.turn.messages
    next_message_seq = min((later for later in message_seqs if later > seq), default=state.length)
    for each in (state.root, *state.branches.values()):
        each.log.withdraw(seq, next_message_seq)
    text = state.unanswered_messages.pop(seq, state.turn.messages.pop(seq, None))
    if text is not None:
        state.refused_texts.add(text)
    if seq == state.filtered_message_seq:
        state.filtered_message_seq = None
    if event.error and seq in state.message_ids:
        turn = TurnState(Trail(event.agent), DEFAULT_LIMITS, "failed")
        turn.failure = Failure(event.error, "")
        message_id = state.message_ids[seq]
        state.messages_by_id[message_id] = state.messages_by_id[message_id]._replace(turn=turn)
    if seq == state.input_seq:
        previous = _find_latest_question(state.root.log.entries)
        state.input = get_text(previous.content) if previous else ""
        state.input_seq = previous.key[0] if previous else None
    if seq == state.turn.message_seq and state.unanswered_messages:
        state.turn.message_seq = state.input_seq


def apply_agent_message(state: SessionState, branch: BranchState, event: e.AgentMessage) -> None:
    if event.message_id is not None:
        state.reply_texts[event.message_id] = event.content
    append_reply(state, branch, event.agent, event.content, (), None)


def apply_model_finished(state: SessionState, branch: BranchState, event: e.ModelFinished) -> None:
    _count_usage(state, event)
    if event.kind == "summary":
        if event.covers:
            first_key, last_key = event.covers
            summary = WindowSummary(tuple(first_key), tuple(last_key), event.content)
            branch.log.get_history(event.agent).summary = summary
        return
    if event.trimmed_before:
        branch.log.get_history(event.agent).trimmed_before = tuple(event.trimmed_before)
    if not event.filtered:
        state.filtered_message_seq = None
    elif state.input_seq in state.unanswered_messages:
        state.filtered_message_seq = state.input_seq
    state.unanswered_messages.clear()
    branch.reply = ()
    branch.outranked_targets = ()
    if event.kind == "mistake":
        key = (state.length, 0)
        entry = MistakeEntry(
            key, "mistake", event.agent, event.content, is_public=False, correction=event.correction or ""
        )
        branch.log.append(entry, branch.active_agent)
    elif event.kind != "refused":
        _accept_reply(state, branch, event)


def _count_usage(state: SessionState, event: e.ModelFinished) -> None:
    turn = state.turn
    usage = event.usage.copy() if event.usage else None
    charge = Charge(event.agent, event.model, usage, event.time, event.provider)
    turn.charges.append(charge)
    state.charges.append(charge)
    turn.step_count += 1
    if usage:
        turn.token_count += (usage["input_tokens"] or 0) + (usage["output_tokens"] or 0)
    if event.omitted_attachments:
        turn.omitted_attachments = list(dict.fromkeys([*turn.omitted_attachments, *event.omitted_attachments]))


def _accept_reply(state: SessionState, branch: BranchState, event: e.ModelFinished) -> None:
    if branch is state.root:
        state.is_reply_owed = False
    state.root.retry = None
    branch.last_failure = None
    branch.reply = [_open_call(state, event, record) for record in event.calls]
    branch.reply_text = event.content
    append_reply(state, branch, event.agent, event.content, branch.reply, copy_json(event.native))
    if event.kind == "answer":
        branch.answer = AgentAnswer(copy_json(event.parsed[0]) if event.parsed else event.content)


def _open_call(state: SessionState, event: e.ModelFinished, record: e.CallRecord) -> ToolCallState:
    call = ToolCallState(record["id"], event.agent, record["tool"], record["arguments"], (state.length, 0))
    call.idempotency_key = f"{event.run_id}-{call.id}"
    call.branch_id = event.branch
    call.error = record.get("error")
    call.is_transfer = record.get("transfer", False)
    if "retry_of" in record:
        call.retry_of = state.unknown_calls[record["retry_of"]].call
    elif state.unknown_calls and event.v == 1:
        call.retry_of = format_1.find_retried_call(state, call)
    if call.retry_of:
        call.idempotency_key = call.retry_of.idempotency_key
    state.open_calls[call.id] = call
    state.call_count += 1
    return call

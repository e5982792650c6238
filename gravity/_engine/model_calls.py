"""One call of a model, and the event that stores its reply."""

from functools import partial
from typing import Any

from gravity import events as e
from gravity._engine.agent_run import AgentRun
from gravity._engine.budgets import price_usage
from gravity._engine.middleware_chain import call_through_model_middleware
from gravity._engine.wrapped_model_call import WrappedModelCall
from gravity.models.base import Model, ModelRequest, Reply, call_model


async def send_request(run: AgentRun, model: Model, request: ModelRequest) -> Reply:
    run.add_live(e.ModelStarted, model=model.name)
    await run.recorder.flush()
    await run.execution.checkpoint_if_cancelled()
    if not run.middleware.model:
        return await call_model(model, request)
    request.model = model
    ctx = run.build_context(is_writable=False)
    if not run.config.middleware.model:  # only tracing, which changes nothing
        return await call_through_model_middleware(run.middleware.model, ctx, request, partial(call_model, model))
    wrapped = WrappedModelCall(model, request)
    reply = await call_through_model_middleware(run.middleware.model, ctx, wrapped.request, wrapped.call_model)
    return wrapped.complete_reply(reply)


def store_reply(run: AgentRun, reply: Reply, kind: e.ReplyKind, content: str, **fields: Any) -> None:
    run.add(
        e.ModelFinished,
        model=reply.model or "",
        kind=kind,
        usage=price_usage(run, reply) if reply.usage else None,
        provider=reply.provider,
        content=content,
        omitted_attachments=list(reply.omitted_attachments) or None,
        **fields,
    )

"""A webhook service for a messaging channel. It has no table or loop of its own, and any number of copies may run.

    uvicorn --factory examples.webhook.demo:create_demo_app

Each handler stores one command and returns. A worker for each tenant runs the turns and sends the replies.
"""

import contextlib
import secrets
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Protocol

import anyio
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, HttpUrl

import gravity
from gravity import Agent, Context, Model, Result, Store, Team, Wait, tool

FOLLOW_UP_DELAY = timedelta(days=1)
ERROR_STATUSES = {gravity.InvalidAnswerError: 422, gravity.MessageConflictError: 409, gravity.LimitError: 429}


class Services(Protocol):
    """The other systems: the messaging channel, and the service that runs exports."""

    async def send_message(self, tenant: str, chat: str, text: str) -> None: ...

    async def start_export(self, tenant: str, chat: str, job_id: str) -> None:
        """Start the job, unless one has this id. It reports to `/{tenant}/chats/{chat}/jobs/{job_id}`."""


class Message(BaseModel):
    id: str = Field(min_length=1)
    text: str = Field(min_length=1)


class Export(BaseModel):
    url: HttpUrl


def build_team(tenant: str, store: Store, model: Model | str, services: Services) -> Team:
    @tool(idempotent=True)
    async def export_invoices(ctx: Context) -> Wait[Export]:
        """Export the customer's invoices. It takes several minutes."""
        await services.start_export(tenant, ctx.session_id, ctx.idempotency_key)
        return Wait(ctx.idempotency_key, expires_in=timedelta(hours=1))

    agent = Agent("Support", instructions=f"You answer the customers of {tenant}.", tools=[export_invoices])
    return Team([agent], model=model, store=store.with_namespace(tenant))


def create_app(
    store: Store,
    model: Model | str,
    services: Services,
    tokens: Mapping[str, str],
    follow_up_delay: timedelta = FOLLOW_UP_DELAY,
) -> FastAPI:
    """`tokens` has the secret with which each tenant's webhooks are called."""
    teams = {tenant: build_team(tenant, store, model, services) for tenant in tokens}

    async def run_tenant_worker(tenant: str) -> None:
        async def send_reply(result: Result) -> None:
            if result.status == "completed":
                await services.send_message(tenant, result.session.id, result.output)

        await teams[tenant].run_worker(on_result=send_reply)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI):
        async with store, anyio.create_task_group() as workers:
            for tenant in teams:
                workers.start_soon(run_tenant_worker, tenant)
            yield
            workers.cancel_scope.cancel()

    async def get_team(tenant: str, authorization: Annotated[str, Header()] = "") -> Team:
        if tenant in tokens and secrets.compare_digest(authorization.encode(), f"Bearer {tokens[tenant]}".encode()):
            return teams[tenant]
        raise HTTPException(401, "The token does not belong to this tenant.")

    TenantTeam = Annotated[Team, Depends(get_team)]
    app = FastAPI(title="Messaging webhooks", lifespan=lifespan)

    @app.exception_handler(gravity.GravityError)
    async def handle_error(request: Request, error: gravity.GravityError) -> JSONResponse:
        return JSONResponse({"error": type(error).__name__}, ERROR_STATUSES.get(type(error), 503))

    @app.post("/{tenant}/chats/{chat}/messages", status_code=202)
    async def receive_message(team: TenantTeam, chat: str, message: Message) -> dict:
        result = await team.submit(message.text, chat, message_id=message.id)
        return {"duplicate": result.duplicate}

    @app.post("/{tenant}/chats/{chat}/stop")
    async def stop_turn(team: TenantTeam, chat: str) -> dict:
        result = await team.cancel_turn(chat, by="customer")
        return {"status": result.status}

    @app.post("/{tenant}/chats/{chat}/jobs/{job_id}", status_code=202)
    async def finish_job(team: TenantTeam, chat: str, job_id: str, export: dict) -> dict:
        result = await team.send_signal(chat, job_id, export, message_id=job_id)
        if not result.duplicate:
            note = "Ask whether the export was what the customer needed."
            await team.schedule_prompt(chat, note, delay=follow_up_delay, cancel_on_message=True)
        return {"duplicate": result.duplicate}

    return app

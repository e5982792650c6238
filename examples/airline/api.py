"""The HTTP API. It keeps nothing between requests, so any worker can serve any of them."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import PositiveInt

import gravity
from gravity import END, Approve, Deny, Handoff, Team
from gravity.web import App, Operator

logger = logging.getLogger(__name__)

# Replace these with your own authentication. A customer's id must hold no "/".
CUSTOMERS = {"Bearer ann-token": "ann", "Bearer bob-token": "bob"}
STAFF = {"Bearer maria-token": Operator("maria")}

# All that a customer sees of a turn. Other events hold tools' arguments, results and payloads.
CUSTOMER_EVENT_FIELDS = {"text_delta": ["agent", "text"], "text_reset": ["agent"], "handoff_started": ["target"]}
ERROR_STATUSES = {
    gravity.InvalidAnswerError: 422,
    gravity.AlreadyResolvedError: 409,
    gravity.SessionBusyError: 409,
    gravity.ConfigError: 409,
}


def get_customer_session(request: Request, chat: str) -> str:
    """A customer names only the chat, so there is no way to name another's session."""
    if customer := CUSTOMERS.get(request.headers.get("authorization")):
        return f"{customer}/{chat}"
    raise HTTPException(401, "Sign in as a customer.")


def get_staff_name(request: Request) -> str:
    if operator := STAFF.get(request.headers.get("authorization")):
        return operator.name
    raise HTTPException(401, "Sign in as staff.")


Session = Annotated[str, Depends(get_customer_session)]
Staff = Annotated[str, Depends(get_staff_name)]
Text = Annotated[str, Body(embed=True, min_length=1, max_length=4000)]


def create_app(team: Team) -> FastAPI:
    inspector = App(team, authorize=lambda request: STAFF.get(request.headers.get("authorization")))
    turns: set[asyncio.Task] = set()

    @asynccontextmanager
    async def lifespan(app: FastAPI):
        # The inspector's lifespan handles deadlines, and resumes the turns of workers that died.
        async with team.store, inspector.lifespan(app):
            yield
            if turns:
                await asyncio.wait(turns, timeout=30)

    app = FastAPI(title="Airline support", lifespan=lifespan)
    staff = APIRouter(prefix="/staff", dependencies=[Depends(get_staff_name)])

    @app.exception_handler(gravity.GravityError)
    async def handle_error(request: Request, error: gravity.GravityError):
        logger.warning("A request failed: %s", error)
        detail = str(error) if request.url.path.startswith("/staff/") else "Please try again."
        return JSONResponse({"detail": detail}, ERROR_STATUSES.get(type(error), 503))

    @app.post("/chats/{chat}")
    async def send_message(session: Session, text: Text, message_id: Text):
        """Stream the reply. After any failure, send the same `message_id` again."""
        options = {"message_id": message_id, "on_pending": "keep"}  # the chat continues while a refund waits
        await team.submit(text, session, **options)  # so 200 means stored, and a refusal has a status of its own
        outbox = asyncio.Queue()

        async def run_turn():
            last_event = {"type": "error"}
            try:
                async with team.stream(text, session, submit_on_cancel=True, **options) as run:
                    async for event in run:
                        if fields := CUSTOMER_EVENT_FIELDS.get(event.type):
                            outbox.put_nowait({name: getattr(event, name) for name in ["type", *fields]})
                waiting = [request.kind for request in run.result.pending]
                last_event = {"type": "done", "text": run.result.output, "waiting": waiting}
            except Exception:
                logger.exception("A turn failed.")
            finally:
                outbox.put_nowait(last_event)
                outbox.put_nowait(None)

        async def generate_events():
            while item := await outbox.get():
                yield f"data: {json.dumps(item)}\n\n"

        # A task of its own, because leaving a stream cancels its run, and a client may leave at any time.
        turn = asyncio.create_task(run_turn())
        turns.add(turn)
        turn.add_done_callback(turns.discard)
        return StreamingResponse(generate_events(), media_type="text/event-stream")

    async def get_transcript(session: str):
        messages = await team.store.session(session).messages()
        visible_messages = [message for message in messages if message["role"] != "tool" and message["content"]]
        return [{"from": message.get("agent", "customer"), "text": message["content"]} for message in visible_messages]

    @app.get("/chats/{chat}")
    async def get_own_transcript(session: Session):
        return await get_transcript(session)

    staff.get("/transcript")(get_transcript)

    @staff.get("/inbox")
    async def list_requests(limit: PositiveInt = 100):
        return await team.store.pending(limit=limit)

    @staff.post("/requests/{request_id}/approve")
    async def approve_request(request_id: str, by: Staff, args: Annotated[dict | None, Body(embed=True)] = None):
        return {"reply": (await team.resolve(request_id, Approve(args, by=by))).output}

    @staff.post("/requests/{request_id}/deny")
    async def deny_request(request_id: str, by: Staff, reason: Text):
        return {"reply": (await team.resolve(request_id, Deny(reason, by=by))).output}

    @staff.post("/say", status_code=204)
    async def send_staff_message(session: Text, text: Text, by: Staff):
        await team.say(session, text, by=by)

    @staff.post("/close", status_code=204)
    async def close_complaint(session: Text, by: Staff):
        """End a complaint. The customer's next message goes to Triage."""
        await team.transfer(session, Handoff(END), by=by)

    app.include_router(staff)
    app.mount("/inspector", inspector)
    return app

"""A server that is built on the SDK alone, and the official client."""

import asyncio
import threading
import uuid
from contextlib import asynccontextmanager

import httpx
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_message_text, new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette


class ScriptedExecutor(AgentExecutor):
    """Each message takes the next step: text to complete the task with, or an async function of the `TaskUpdater`."""

    def __init__(self, steps):
        self.steps = list(steps)
        self.messages = []
        self.cancelled_ids = []

    @property
    def texts(self):
        return [get_message_text(message) for message in self.messages]

    async def execute(self, context, event_queue):
        step = self.steps[len(self.messages)]
        self.messages.append(context.message)
        if isinstance(step, types.Message):
            await event_queue.enqueue_event(step)
            return
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        await (complete_with(types.Part(text=step)) if isinstance(step, str) else step)(updater)

    async def cancel(self, context, event_queue):
        self.cancelled_ids.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def complete_with(*parts):
    async def step(updater):
        await updater.add_artifact(list(parts))
        await updater.complete()

    return step


def ask(question):
    return lambda updater: updater.requires_input(updater.new_agent_message([types.Part(text=question)]))


class BlockedStep:
    """Completes the task once `released` is set."""

    def __init__(self, text):
        self.text = text
        self.released = threading.Event()

    async def __call__(self, updater):
        await updater.start_work()
        await asyncio.to_thread(self.released.wait)
        await complete_with(types.Part(text=self.text))(updater)


class SDKServer:
    """An ASGI app. `intercept`, if set, is a function of the request's path that may return a response of its own."""

    def __init__(self, steps, binding="JSONRPC"):
        self.executor = ScriptedExecutor(steps)
        self.headers = []
        self.intercept = None
        self.card = types.AgentCard(
            name="Courier",
            description="Delivers parcels.",
            version="1",
            capabilities=types.AgentCapabilities(streaming=True),
            supported_interfaces=[types.AgentInterface(protocol_binding=binding, protocol_version="1.0")],
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[types.AgentSkill(id="deliver", name="Deliver", description="Delivers.", tags=["parcel"])],
        )
        handler = DefaultRequestHandler(self.executor, InMemoryTaskStore(), self.card)
        routes = create_jsonrpc_routes(handler, "/") if binding == "JSONRPC" else create_rest_routes(handler)
        self.app = Starlette(routes=[*create_agent_card_routes(self.card), *routes])

    def set_url(self, url):
        self.url = url
        self.card.supported_interfaces[0].url = url

    async def __call__(self, scope, receive, send):
        response = None
        if scope["type"] == "http":
            self.headers.append(dict(scope["headers"]))
            response = self.intercept and self.intercept(scope["path"])
        await (response or self.app)(scope, receive, send)


class OfficialClient:
    def __init__(self, client):
        self.client = client

    async def stream(self, content, *, configuration=None, **fields):
        parts = [types.Part(text=content)] if isinstance(content, str) else content
        fields.setdefault("message_id", str(uuid.uuid4()))
        message = types.Message(role=types.Role.ROLE_USER, parts=parts, **fields)
        request = types.SendMessageRequest(message=message, configuration=configuration)
        return [response async for response in self.client.send_message(request)]

    async def send(self, content, **fields):
        [response] = await self.stream(content, **fields)
        return response.task

    async def start(self, content, **fields):
        configuration = types.SendMessageConfiguration(return_immediately=True)
        return await self.send(content, configuration=configuration, **fields)

    async def get(self, task):
        return await self.client.get_task(types.GetTaskRequest(id=task.id))

    async def cancel(self, task):
        return await self.client.cancel_task(types.CancelTaskRequest(id=task.id))


@asynccontextmanager
async def connect(url, token, streaming=False):
    async with httpx.AsyncClient(headers={"authorization": f"Bearer {token}"}, trust_env=False, timeout=60) as http:
        yield OfficialClient(await create_client(url, ClientConfig(streaming=streaming, httpx_client=http)))


def get_state(task):
    return types.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def get_answer(task):
    return "".join(part.text for artifact in task.artifacts for part in artifact.parts)

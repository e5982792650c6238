"""The service with a keyword-matching model and printed output, so that it runs without a key or a channel."""

import os
import re

import anyio
from fastapi import FastAPI

from gravity import ModelRequest, SQLiteStore
from gravity.testing import FunctionModel, Step, call

from .service import create_app

TOKENS = {"acme": "acme-token", "globex": "globex-token"}


class PrintingServices:
    async def send_message(self, tenant: str, chat: str, text: str) -> None:
        print(f"To {tenant}/{chat}: {text}")

    async def start_export(self, tenant: str, chat: str, job_id: str) -> None:
        print(
            f'To finish the export, post {{"url": "https://example.com/1.csv"}} to /{tenant}/chats/{chat}/jobs/{job_id}'
        )


async def get_reply(request: ModelRequest) -> Step:
    text = request.messages[-1]["content"]
    if url := re.search(r'https://[^"]+', text):
        return f"Your invoices are at {url[0]}"
    if "A note from the application" in text:
        return "Was the export what you needed?"
    if "invoices" in text:
        return call("export_invoices")
    if text.endswith("essay"):
        await anyio.sleep(60)
    return f"You wrote: {text}"


def create_demo_app() -> FastAPI:
    model = os.environ.get("MODEL") or FunctionModel(get_reply)
    return create_app(SQLiteStore("sessions.db"), model, PrintingServices(), TOKENS)

"""A session that version 0.1 paused through litellm resumes on the direct route, with its reasoning."""

import json
import shutil

import pytest

from gravity import Approve, SQLiteStore
from tests.models.paused_sessions import DATABASE, VARIABLES, get_environment, make_server, make_team
from tests.models.providers import DeepSeek, Gemini, compute_signature
from tests.models.sdk_types import check_against_sdk


@pytest.mark.parametrize("output", [None, int])
@pytest.mark.parametrize("provider", VARIABLES)
async def test_a_paused_session_resumes_with_its_reasoning(provider, output, tmp_path, monkeypatch):
    session_id = f"{provider.__name__}-{output is int}"
    with make_server(provider, "7") as server:
        for name, value in get_environment(provider, server).items():
            monkeypatch.setenv(name, value)
        async with SQLiteStore(shutil.copy(DATABASE, tmp_path)) as store:
            answers = {request.id: Approve() for request in await store.pending() if request.session_id == session_id}
            result = await make_team(provider, store, output).resume(session_id, answers)
    assert (result.output, server.refusals) == (7 if output else "7", [])
    [request] = server.requests
    body = json.dumps(request.body)
    assert (compute_signature("lookup") if provider is Gemini else f"{provider.__name__} thought 1") in body
    assert "aiohttp" in request.headers["user-agent"] and "__thought__" not in body
    if provider is not DeepSeek:
        check_against_sdk(request)

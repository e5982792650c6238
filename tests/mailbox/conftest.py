from pathlib import Path

import anyio
import pytest

from tests.mailbox.scenario import Scenario

OMITTED_COMBINATIONS = {("sqlite", "asyncio"), ("postgres", "trio")}


def pytest_collection_modifyitems(items):
    """To keep the suite short, each durable store runs under one event loop, and `MemoryStore` under both."""

    def is_omitted(item):
        if not item.path.is_relative_to(Path(__file__).parent) or not hasattr(item, "callspec"):
            return False
        has_own_event_loop = any(mark.args[0] == "anyio_backend" for mark in item.iter_markers("parametrize"))
        parameters = item.callspec.params
        combination = (parameters.get("backend"), parameters.get("anyio_backend"))
        return combination in OMITTED_COMBINATIONS and not has_own_event_loop

    items[:] = [item for item in items if not is_omitted(item)]


@pytest.fixture
async def scenario(open_store, anyio_backend):
    async with anyio.create_task_group() as task_group:
        yield Scenario(open_store, task_group)
        task_group.cancel_scope.cancel()

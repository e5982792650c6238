import os
import time

import pytest

from tests.helpers import skip_unless_ci

pytest_plugins = ["tests.backends"]

# Tests talk to loopback only.
os.environ.update(
    LITELLM_MODE="PRODUCTION",
    LITELLM_OFFLINE_MODE="true",
    LITELLM_LOCAL_MODEL_COST_MAP="true",
    AWS_EC2_METADATA_DISABLED="true",
    OTEL_INSTRUMENTATION_A2A_SDK_ENABLED="false",
)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def service():
    """`service(variable)` returns the server address in that environment variable, or skips the test."""

    def get_address(variable):
        if not os.environ.get(variable):
            skip_unless_ci(f"{variable} is not set; see CONTRIBUTING.md")
        return os.environ[variable]

    return get_address


@pytest.fixture
def advance_clock(monkeypatch):
    """`advance_clock(seconds)` moves `time.time()`, which deadlines and retries are read from, forward."""

    def advance(seconds):
        get_previous_time = time.time
        monkeypatch.setattr(time, "time", lambda: get_previous_time() + seconds)

    return advance

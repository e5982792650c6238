import pytest


@pytest.fixture
def anyio_backend():
    """Parsing and validation do not depend on the event loop."""
    return "asyncio"

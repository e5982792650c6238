import pytest

from tests.pauses.harness import Harness


@pytest.fixture
def harness(store):
    return Harness(store)

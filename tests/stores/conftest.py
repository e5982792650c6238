import pytest

from tests.stores.refunds import Ledger


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path)

import pytest

from gravity.testing.conformance import StoreConformance


class TestStores(StoreConformance):
    @pytest.fixture(autouse=True)
    def _data(self, open_store):
        self.open = open_store

    def open_store(self, lease):
        return self.open(lease=lease)

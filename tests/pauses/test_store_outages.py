"""A living worker keeps trying to store a tool's result for as long as its lease lasts."""

import anyio
import pytest

from gravity import Context, SQLiteStore, StoreError
from gravity.testing import call
from tests.helpers import make_agent


class UnavailableStore(SQLiteStore):
    """Its next `failure_count` writes raise: after they were applied if `applies_writes`, else before."""

    failure_count = 0
    applies_writes = False

    async def append(self, batch):
        if self.failure_count == 0:
            return await super().append(batch)
        self.failure_count -= 1
        if self.applies_writes:
            await super().append(batch)
        raise StoreError("The database is locked.")


def make_billing(store, payments, failure_count, *steps):
    async def pay(amount: int) -> str:
        payments.append(amount)
        store.failure_count = failure_count
        return "Paid."

    return make_agent("Billing", *steps, tools=[pay], store=store)


@pytest.mark.parametrize("applies_writes", [False, True])
@pytest.mark.parametrize("amounts", [[1], [1, 2, 3]], ids=["one_call", "parallel_calls"])
async def test_a_result_is_stored_once_after_the_store_recovers(tmp_path, amounts, applies_writes):
    payments = []
    async with UnavailableStore(tmp_path / "sessions.db") as store:
        store.applies_writes = applies_writes
        agent = make_billing(store, payments, 2, [call("pay", amount=amount) for amount in amounts], "Done.")
        assert (await agent.run("Pay.", "s")).output == "Done."
        statuses = [event.status for event in await store.session("s").events() if event.type == "tool_finished"]
    assert sorted(payments) == amounts
    assert statuses == ["ok"] * len(amounts)


async def test_the_attempts_end_with_the_lease(tmp_path):
    async with UnavailableStore(tmp_path / "sessions.db", lease=0.3) as store:
        with pytest.raises(StoreError, match="locked"):
            await make_billing(store, [], 1_000_000, call("pay", amount=1), "Done.").run("Pay.", "s")


async def test_a_failed_write_of_a_custom_event_does_not_cost_the_tools_result(tmp_path):
    async def pay(ctx: Context) -> str:
        store.failure_count = 1
        ctx.emit("progress", 50)
        while store.failure_count:
            await anyio.lowlevel.checkpoint()
        return "Paid."

    async with UnavailableStore(tmp_path / "sessions.db") as store:
        agent = make_agent("Billing", call("pay"), "Done.", tools=[pay], store=store)
        assert (await agent.run("Pay.", "s")).output == "Done."

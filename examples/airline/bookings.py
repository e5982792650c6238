"""The airline's own data. The tools get it as `ctx.deps`, bound to a customer whom no model can choose."""

from dataclasses import dataclass, field

import asyncpg

from gravity import OutcomeUnknownError, ToolError


@dataclass(frozen=True)
class Bookings:
    dsn: str = field(repr=False)
    customer: str

    async def list_all(self) -> list[dict]:
        return await self._run_query(
            "SELECT ref, flight, seat, fare, euros AS refunded FROM bookings LEFT JOIN refunds USING (ref)"
            " WHERE customer = $1 ORDER BY ref",
            self.customer,
        )

    async def get_booking(self, ref: str) -> dict:
        for booking in await self.list_all():
            if booking["ref"] == ref:
                return booking
        raise ToolError(f"You have no booking {ref}.")

    async def change_seat(self, ref: str, seat: str) -> None:
        await self.get_booking(ref)
        await self._run_query("UPDATE bookings SET seat = $2 WHERE ref = $1", ref, seat)

    async def check_refund(self, ref: str, euros: int) -> None:
        booking = await self.get_booking(ref)
        if euros > booking["fare"]:
            raise ToolError(f"The fare was only {booking['fare']} EUR.")

    async def refund(self, ref: str, euros: int, key: str) -> None:
        """Pay once for a booking. As at a payment service, a repeated key succeeds and pays nothing more."""
        await self.check_refund(ref, euros)
        try:
            await self._run_query("INSERT INTO refunds VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", ref, euros, key)
            paid = await self._run_query("SELECT ref FROM refunds WHERE key = $1", key)
        except (OSError, asyncpg.PostgresConnectionError) as error:
            raise OutcomeUnknownError("The connection was lost during the payment.") from error
        if not paid:
            raise ToolError(f"{ref} was refunded before.")

    async def _run_query(self, sql: str, *args: object) -> list[dict]:
        # No pool, so the team works without the web app's start-up, as under the `gravity` command.
        connection = await asyncpg.connect(self.dsn)
        try:
            return [dict(row) for row in await connection.fetch(sql, *args)]
        finally:
            await connection.close()

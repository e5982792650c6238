"""The internals of `PostgresStore`."""

"""The internals of `SQLiteStore`."""

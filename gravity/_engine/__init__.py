"""The engine: it admits a command, and runs the one loop on the session's journal."""

"""Threads, event loops, timeouts, back-off and forks."""

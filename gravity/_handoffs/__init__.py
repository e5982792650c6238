"""Handoff values, and the tools that return them."""

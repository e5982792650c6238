"""The conversation, written once for each framework.

Each module has `async def build_conversation(scenario)`, which returns an async function that runs one conversation and
returns the answer. Some also have `build_parallel_branches(scenario)`, for scenarios with a `branch_count`.

Imports that only some scenarios need are lazy, so that no framework pays for them at start-up.
"""

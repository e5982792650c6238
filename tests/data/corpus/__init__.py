"""Journals that release 0.1 wrote in format 1, each with what that release read from it and did on resume.

- `team`: the agents that wrote the journals and that resume them.
- `snapshots`: reads and resumes a stored session through the public API.
- `internals`: the only access to internals, for what the public API does not show.
- `files`: loads the corpus, and builds format 1 databases from it.
- `comparison`: compares a snapshot with its expectation, apart from rewording.
- `amend`: records the expectations that a bug fix changes.
- `generate`: wrote the corpus. The journals are never written again.
"""

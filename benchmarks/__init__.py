"""Benchmarks. `python -m benchmarks` compares Gravity with its peers."""

"""Measurements through the real trainer. Run them from the repository root: `python -m benchmarks.NAME`."""

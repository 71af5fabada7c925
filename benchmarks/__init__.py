"""Benchmarks: each module is one table, run as `python -m benchmarks.NAME`."""

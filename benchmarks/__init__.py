"""The benchmarks behind `docs/results.md`. Run a table with `python -m benchmarks TABLE`."""

"""Speed and scale, as ratios measured in one run. See `python -m benchmarks.speed --help`."""

"""Playing episodes in OGBench's envs."""

"""Recording datasets: from a user's env, and by OGBench's recipes."""

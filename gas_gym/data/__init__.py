"""Recorded trajectories: the dataset, its readers and its recorders."""

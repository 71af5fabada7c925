"""Graph-Assisted Stitching for Gymnasium and Stable-Baselines3."""

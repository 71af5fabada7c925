"""Evaluation, health checks and pictures."""

"""Plumbing that needs no torch."""

"""Manipulation: routes over the arrangements of objects."""

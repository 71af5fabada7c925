"""Compiled arithmetic: dense layers, distances and neighbour searches."""

"""Improving a finished agent in its env."""

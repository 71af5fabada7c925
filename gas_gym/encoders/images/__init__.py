"""Encoders of states that hold images."""

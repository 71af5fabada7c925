"""Telling what the user gave, and choosing its reader."""

"""The saved file, which `docs/format.md` describes."""

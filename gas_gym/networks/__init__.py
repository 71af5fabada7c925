"""ψ and the low-level actor."""

"""Routes over places: a node is a point in ψ, and an edge a move between two."""

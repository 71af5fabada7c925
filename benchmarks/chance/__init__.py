"""Planning under chance and cost, and practice."""

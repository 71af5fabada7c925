"""A model of how the data moves, and what it tells: the columns' roles, and the forecast."""

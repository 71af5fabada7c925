"""From the graph and a goal to a direction."""

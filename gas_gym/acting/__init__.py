"""From an observation and a goal to an action, one step at a time."""

"""The controller slot: which action leads to a subgoal."""

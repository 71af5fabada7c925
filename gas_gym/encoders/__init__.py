"""The encoder slot: what the state is, given an observation and the episode so far."""

"""The route slot: where to go next, at what cost and with what chance."""

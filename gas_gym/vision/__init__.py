"""Images: their layouts, and the networks that turn them into columns of a state."""

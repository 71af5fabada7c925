"""Goal-conditioned environments and the wrappers that steer them."""

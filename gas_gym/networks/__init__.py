"""The networks that the slots share, and the loop that trains them."""

"""The losses, the two trainers and the loop that they share."""

"""The losses, the trainers and the update loop that they share."""

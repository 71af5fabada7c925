"""The three stages of learning."""

"""Small worlds that differ in kind, and logs with everyday flaws, under one configuration."""

"""The paper's seven baselines, each trained for a given time on the product's data."""

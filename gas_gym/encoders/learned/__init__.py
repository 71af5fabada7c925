"""The learned encoder: from scans, cameras and grids to a place on a map of the data."""

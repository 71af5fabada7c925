"""From embeddings to the graph."""

"""From embeddings to a graph, and from the graph to a direction."""

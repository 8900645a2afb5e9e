"""Questions about a graph that several rule families, or the searches, ask."""

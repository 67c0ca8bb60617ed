"""The verbs. Each joins data, graph, methods and format, and knows nothing of the terminal."""

"""Read and tidy a float model, find its layers, and run it in pieces."""

"""Samples from folders, arrays and loaders; preprocessing; synthetic samples."""

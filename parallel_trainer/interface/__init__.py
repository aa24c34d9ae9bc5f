"""Requests, results and events: the types that cross every boundary. Nothing here imports torch or NumPy."""

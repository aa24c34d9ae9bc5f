"""Readers of arrays and images, and the cache for large ones."""

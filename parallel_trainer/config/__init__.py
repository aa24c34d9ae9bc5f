"""The config: its schema, and how it is read and checked. Nothing here imports torch or NumPy."""

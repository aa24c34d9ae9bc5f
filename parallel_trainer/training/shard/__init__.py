"""One shard: reading its rows, and its forward and backward pass."""

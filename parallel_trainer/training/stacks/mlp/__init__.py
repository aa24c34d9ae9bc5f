"""The built-in `mlp`, with a manual backward pass. A single shard is a stack of one, so it has the same bits."""

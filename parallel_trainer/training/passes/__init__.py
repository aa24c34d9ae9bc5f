"""One shard's forward pass: reading its rows, calling the model and the loss, and scoring its outputs."""

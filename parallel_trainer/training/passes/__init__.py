"""One shard's forward pass: resetting the model, reading the rows, calling the model and the loss, and scoring."""

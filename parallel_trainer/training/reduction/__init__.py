"""How the shards' gradients are added, in an order that no number of workers changes."""

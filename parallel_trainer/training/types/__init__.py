"""The data that passes through training: shards, sums of gradients, outputs and fingerprints."""

"""A loss that sees the joined outputs of all shards, by gradient caching (Gao et al., 2021)."""

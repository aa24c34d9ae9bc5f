"""The training loop, its state, and what happens between epochs."""

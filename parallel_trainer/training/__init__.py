"""A fold's loop and state, one shard, one round, and evaluation. Nothing here knows of processes or run folders."""

"""`test`, `predict` and `export`: the commands that use a run's saved models."""

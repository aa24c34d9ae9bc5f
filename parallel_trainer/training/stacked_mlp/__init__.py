"""The built-in `mlp`, with a manual backward pass, so that many folds can take a step in one batched pass.

A small model spends its time in Python and dispatch, not in arithmetic. `MlpGradient` is the one definition of
its gradient, which a single shard uses too; so whether, and with whom, a fold is stacked never moves a bit.
"""

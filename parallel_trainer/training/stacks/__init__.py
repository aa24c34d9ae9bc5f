"""Many folds of one shape take each step in one batched pass, since a small model spends its time in Python.

Whether, and with whom, a fold is stacked never moves a bit. `stack` takes the steps, with gradients from a provider:
`mlp` has the built-in model's own arithmetic, and `recorded` batches the record of any other.
"""

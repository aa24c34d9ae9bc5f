"""Many folds of one shape take each step in one batched pass, since a small model spends its time in Python.

Whether, and with whom, a fold is stacked never changes its result. `gradients` batches the trace of one member, by the
`rules` that keep each member's bits, and `groups` step the members' weights side by side, by the loop's own step.
"""

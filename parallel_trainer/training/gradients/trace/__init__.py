"""Traces a shard's forward pass, loss and backward pass as operator calls, and replays them.

A replay runs no Python module and no autograd, and has the eager bits. A wrong record would be a silently wrong result,
so a record is made only of code that can do nothing but call operators on tensors whose shapes follow from the inputs'.

    python_state   all that the code can reach in Python, which must be plain data that does not change
    recorder       the operators that it calls, none of which may depend on a value or write to the model
    record         what those two give, and `program` compiles
    replayer       when to record, and the checks against eager bits
"""

"""Traces a shard's forward pass, loss and backward pass as operator calls, and computes later shards from that.

A trace runs no Python module and no autograd, and has the eager bits. A wrong one would be a silently wrong result, so
only code is traced that can do nothing but call the same operators, whatever values its tensors hold.

    python_state   all that the code can reach in Python, which must be `harmless` and must not change
    tracer         the operators that it calls, none of which may depend on a value or write to the model
    eager_calls    the operators that it calls when no tracer listens, which must be the same
    shard_trace    what those three give for a training shard, and `program` compiles
    traced         when to trace, and the later checks against eager bits
"""

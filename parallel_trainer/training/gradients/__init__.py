"""The ways to a shard's gradient. Eager code is the reference: any other way has its bits, or is not used.

runner     chooses the way for a fold; engines call nothing else
eager      the interface, `Way`, and its reference: the user's code and autograd
gpu        the same, with one wait for the device in each run of shards
two_pass   for a loss of the whole batch: outputs first, and gradients once that loss is known
trace      the same operators without the user's Python, for small models on a CPU
"""

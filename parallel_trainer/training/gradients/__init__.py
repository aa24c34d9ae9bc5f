"""The ways to a shard's gradient. Eager code is the reference: any other way has its bits, or is not used.

runner     chooses the way for a fold; engines call nothing else
eager      the interface, `Way`, and its reference: the user's code and autograd
gpu        the same, with one wait for the device in each run of shards
trace      the same operators without the user's Python, for small models on a CPU

Shards that need each other, for BatchNorm or for the loss, are computed in turns, with an exchange after each.

batch              the coordinator's side, which answers their requests
lockstep           a worker's side, which takes each shard to its next exchange
suspending         how eager code waits there
whole_batch_loss   a loss on the joined outputs
"""

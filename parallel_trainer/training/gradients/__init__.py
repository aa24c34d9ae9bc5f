"""The ways to a shard's gradient. Eager code is the reference: any other way has its bits, or is not used."""

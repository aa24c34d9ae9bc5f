"""Addressed randomness: a draw depends on what it is for, never on who made it or when."""

import hashlib
import random
from enum import IntEnum

import numpy as np
import torch


class Purpose(IntEnum):
    """What a stream of random numbers is for. The values are part of every published result."""

    IMPORT = 0
    DATASET = 1
    INITIAL_WEIGHTS = 2
    SHUFFLE = 3
    TRAINING = 4
    EVALUATION = 5
    REHEARSAL = 6
    EPOCH = 7
    CONSTRAINT = 8
    METRICS = 9
    SPLIT = 10
    INITIALISER = 11
    SAMPLER = 12
    STEP = 13
    PASS = 15  # through the model, once a training shard's rows have been read
    WHOLE_BATCH = 16
    LOSS_WEIGHTS = 18
    BASELINE = 19
    IMPORTANCE = 20
    FIT = 21
    PREPROCESS = 22
    PERMUTATION = 23


# Torch's generator keeps a seed of 64 bits, and uses the low 32. So the high ones can say what the seed is for.
_FOR_PASS = 0x70617373


def entropy(seed: int, purpose: Purpose, *indices: int) -> int:
    """Return the 128 random bits that belong to an address."""
    # A hash, not a sum: with seed + epoch, seed 2 would replay seed 1's shuffles one epoch early.
    address = ("%d/" * (2 + len(indices))) % (seed, purpose, *indices)
    return int.from_bytes(hashlib.blake2b(address.encode(), digest_size=16).digest(), "little")


def generator_for(seed: int, purpose: Purpose, *indices: int) -> np.random.Generator:
    """Return the same generator for the same address, in any process."""
    return np.random.default_rng(entropy(seed, purpose, *indices))


def seed_torch(seed: int, purpose: Purpose, *indices: int) -> int:
    """Seed torch's generator on the CPU alone, and return the address's entropy."""
    bits = entropy(seed, purpose, *indices)
    torch.default_generator.manual_seed(bits & 0xFFFFFFFF | (_FOR_PASS << 32 if purpose == Purpose.PASS else 0))
    return bits


def is_seeded_for_pass() -> bool:
    return torch.default_generator.initial_seed() >> 32 == _FOR_PASS


def seed_globals(seed: int, purpose: Purpose, *indices: int) -> int:
    """Seed torch, NumPy and `random` from an address, and return a fourth 32-bit seed for other generators."""
    bits = seed_torch(seed, purpose, *indices)
    # Each gets bits of its own: all three are Mersenne Twisters, and one seed would correlate them.
    np.random.seed(bits >> 32 & 0xFFFFFFFF)
    random.seed(bits >> 64 & 0xFFFFFFFF)
    if torch.cuda.is_initialized():  # a Philox generator, so it may share the others' bits
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(bits & 2**63 - 1)
    return bits >> 96

import random

import numpy as np


class Rows:
    """It draws from two generators of its own, so the digest of its items depends on which gets which seed."""

    def __init__(self, path):
        arrays = np.load(path)
        self.x, self.y = arrays["x"], arrays["y"]
        self.shift = random.Random()
        self.noises = [np.random.RandomState()]

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        noise = self.noises[0].randint(-4, 5, 4) + self.shift.getrandbits(2)
        return (self.x[row] + noise / 64).astype(np.float32), self.y[row]

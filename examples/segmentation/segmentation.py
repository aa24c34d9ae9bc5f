"""Segments generated discs and squares, not real scans. Albumentations moves image and mask together."""

import os

import numpy as np
import torch
from torch import nn

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the internet for its newest version

import albumentations


class Scans(torch.utils.data.Dataset):
    """The four scans of each patient in patients.csv show the same two shapes, so they belong in one fold."""

    def __init__(self, training: bool) -> None:
        moves = [albumentations.HorizontalFlip(), albumentations.Affine(rotate=(-30, 30), scale=(0.9, 1.1))]
        self.augment = albumentations.Compose(moves if training else [])

    def set_random_seed(self, seed: int) -> None:
        """Called for each shard: Albumentations keeps generators of its own."""
        self.augment.set_random_seed(seed)

    def __len__(self) -> int:
        return 60

    def __getitem__(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        y, x = np.mgrid[:32, :32]
        disc_y, disc_x, square_y, square_x = np.random.default_rng(row // 4).integers(7, 25, size=4)
        mask = np.where(
            np.hypot(y - disc_y, x - disc_x) < 6, 1, 2 * (np.maximum(abs(y - square_y), abs(x - square_x)) < 5)
        )
        image = np.array([0, 1, -1])[mask] + np.random.default_rng([1, row]).normal(0, 0.7, mask.shape)
        moved = self.augment(image=image.astype(np.float32), mask=mask.astype(np.uint8))
        return moved["image"][None], moved["mask"].astype(np.int64)


def build() -> nn.Module:
    blocks = [[nn.Conv2d(before, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()] for before in (1, 16)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Conv2d(16, 3, 1))

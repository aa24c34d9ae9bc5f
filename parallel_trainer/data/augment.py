"""The built-in augmentation of images."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from parallel_trainer.runtime.preprocessing import infer_channels
from parallel_trainer.support.errors import InputError


class FlipAndCrop:
    """Mirrors half of the images left to right, pads each with zeros, and crops it back at a random place."""

    def __init__(self, flip: bool = True, padding: int = 4, channels: str | None = None) -> None:
        if type(padding) is not int or padding < 0 or channels not in (None, "first", "last"):
            message = "padding must be a whole number of 0 or more, and channels first or last."
            raise InputError(message, "data.transform.args")
        self._flip, self._padding, self._channels = flip, padding, channels

    def __call__(self, inputs: Any, target: Any) -> tuple[Tensor, Any]:
        if not isinstance(inputs, Tensor) or inputs.ndim not in (3, 4):
            raise InputError(
                "flip_and_crop needs one array of images. Write a transform of your own.", "data.transform"
            )
        last = inputs.ndim == 4 and (self._channels or infer_channels(tuple(inputs.shape[1:]))) == "last"
        images = inputs.movedim(3, 1) if last else inputs
        height, width = images.shape[-2:]
        corners = torch.randint(2 * self._padding + 1, (len(images), 2)).tolist()
        mirrored = (torch.rand(len(images)) < 0.5 * self._flip).tolist()
        crops = [
            (image.flip(-1) if mirror else image)[..., top : top + height, left : left + width]
            for image, mirror, (top, left) in zip(
                functional.pad(images, [self._padding] * 4), mirrored, corners, strict=True
            )
        ]
        return torch.stack([crop.movedim(0, 2) if last else crop for crop in crops]), target

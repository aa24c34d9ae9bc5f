"""What each process does to its model when it meets a new epoch."""

import torch

from parallel_trainer.seeds import Purpose
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.model.layer_rules import by_parameter


def set_epoch_hooks(fold: Fold, flat_model: FlatModel, epoch: int) -> None:
    """Unfreeze the layers that are due, and call the model's `set_epoch`. Its changes to buffers are not published."""
    for parameter, first_epoch in by_parameter(fold.config, flat_model.module, "train_from_epoch").items():
        parameter.requires_grad_(epoch >= first_epoch)
    if callable(set_epoch := getattr(flat_model.module, "set_epoch", None)):
        flat_model.buffers.reset()
        versions = flat_model.versions()
        fold.seed(Purpose.EPOCH, epoch)
        with torch.no_grad():
            set_epoch(epoch)
        flat_model.refuse_writes(versions, "set_epoch")
        flat_model.forget_mode()

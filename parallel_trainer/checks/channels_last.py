"""Whether a trial's convolutions are laid out channels last, which is faster and gives other bits.

That follows from its layers and its code. Neither time nor the state of the machine has a say.
"""

from dataclasses import replace

import torch
from torch import nn

from parallel_trainer.checks.rehearsal.passes import whole_pass
from parallel_trainer.runtime.calls import pick, step_through, takes
from parallel_trainer.runtime.weights import convolutions
from parallel_trainer.support.errors import lacks_memory
from parallel_trainer.support.seeds import Purpose
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.model import onednn_guard
from parallel_trainer.training.passes.forward import Given
from parallel_trainer.training.types.shards import Shard, Subset

_TRIES = 2  # so that a passing fault, as in a download, is not taken for the layout's


def suits_channels_last(fold: Fold) -> bool:
    trial, given = fold.trial, fold.config.train.channels_last
    if given is not None:
        return given
    # An optimizer or a constraint of the user's may call .view on a weight.
    if trial.runs_code_on_weights or fold.config.train.portable:  # whose kernels gain nothing
        return False
    if all(len(shape) < 2 for shape in trial.source.description.input_shapes):
        return False
    if trial.config.model.is_built_in:
        return _has_suitable_layers(fold, fold.build_model())
    for _ in range(_TRIES):
        try:
            return _runs_channels_last(fold)
        except Exception as error:  # as when a model calls .view on a feature map
            if lacks_memory(error):
                raise
    return False


def _has_suitable_layers(fold: Fold, model: nn.Module) -> bool:
    layers = convolutions(model)
    meets_fault = fold.config.train.precision == "float32" and any(map(onednn_guard.may_divert, layers))
    return bool(layers) and not meets_fault


def _runs_channels_last(fold: Fold) -> bool:
    """If its layers suit that layout, take two rows forward and backward in it."""
    config, rows = fold.config.with_values({"train.channels_last": True}), fold.rows.train[:2]
    trial = replace(fold.trial, config=config)
    fold = replace(fold, trial=trial, scalings=trial.source.fit(rows))
    model = fold.build_model()
    if not _has_suitable_layers(fold, model):
        return False
    model.to(trial.dtype)
    getattr(model, "set_epoch", lambda epoch: None)(1)
    for subset in (Subset.HELD_OUT, Subset.TRAINING):
        training = subset == Subset.TRAINING
        model.train(training)
        fetched = trial.source.fetch(rows, training, fold.seed(Purpose.INITIAL_WEIGHTS))
        pair = trial.source.assemble(fetched, fold.scalings, trial.dtype)
        if config.sequences:
            frames = pair[0][:, : config.sequences.truncate]
            output = step_through(config.sequences, model, frames, None, carries=takes(model.forward, "state"))[0]
            results = [pick(output, config.model.output, "model.output").sum()]
        else:
            given, shard = Given(*pair, None, len(rows)), Shard(subset, 1, 0, 0, 1, rows)
            passes = [whole_pass(fold, model, given, shard._replace(phase=at)) for at in range(len(trial.losses))]
            results = [term.total for done in passes for term in done.terms]
    torch.autograd.backward([result for result in results if result.requires_grad])
    return True

"""Decides once for an experiment, and never by timing, whether its convolutions are laid out channels last.

That layout is faster, but it moves bits, and a model that calls `.view` on a feature map fails under it.
"""

import os
from dataclasses import replace
from enum import IntEnum

import torch

from parallel_trainer.environment import die_with_parent
from parallel_trainer.parts.loader import takes
from parallel_trainer.seeds import Purpose
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model import onednn_guard
from parallel_trainer.training.model.calls import step_through
from parallel_trainer.training.model.edits import convolutions
from parallel_trainer.training.protocol import Subset
from parallel_trainer.training.shard.forward import forward, pick

_MOST_TRIES = 3


class Verdict(IntEnum):
    """The values are the exit statuses of the child that tries the model."""

    SUITS = 0
    FAILS = 1
    UNSAFE = 2  # it has a convolution that `onednn_guard` must divert


def try_channels_last(fold: Fold) -> Verdict:
    """The layout suits a model that has 2-D convolutions, and takes two rows forward and backward with them so."""
    shapes, part = fold.trial.source.description.input_shapes, fold.config.model
    steps_weights = fold.trial.constraint or fold.trial.optimizer  # other code that may call .view on a weight
    if steps_weights or all(len(shape) < 2 for shape in shapes):
        return Verdict.FAILS
    if part.is_built_in:
        layers = convolutions(fold.build_model()) if part.name in ("cnn", "resnet") else []
        if not any(layer.kernel_size == (1, 1) and layer.in_channels < onednn_guard.SAFE_CHANNELS for layer in layers):
            return Verdict.SUITS if layers else Verdict.FAILS
    # In a child, so that neither a crash nor a side effect of the trial reaches the run.
    for _ in range(_MOST_TRIES):
        if (child := os.fork()) == 0:
            verdict = Verdict.FAILS
            try:
                die_with_parent()
                for descriptor in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
                verdict = _try_two_rows(fold)
            finally:
                os._exit(verdict)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) in list(Verdict):
            return Verdict(status)
    return Verdict.FAILS


def _try_two_rows(fold: Fold) -> Verdict:
    train = fold.config.train.model_copy(update={"channels_last": True})
    config, rows = fold.config.model_copy(update={"train": train}), fold.rows.train[:2]
    trial = replace(fold.trial, config=config)
    fold = replace(fold, trial=trial, scalings=trial.source.fit(rows))
    if not convolutions(model := fold.build_model()):
        return Verdict.FAILS
    model.to(trial.dtype)
    getattr(model, "set_epoch", lambda epoch: None)(1)
    for subset in (Subset.HELD_OUT, Subset.TRAINING):
        model.train(training := subset == Subset.TRAINING)
        fetched = trial.source.fetch(rows, training, fold.seed(Purpose.INITIAL_WEIGHTS))
        pair = trial.source.assemble(fetched, fold.scalings, trial.dtype)
        if config.sequences:
            frames = pair[0][:, : config.sequences.truncate]
            output = step_through(config, model, frames, None, carries=takes(model.forward, "state"))[0]
            results = [pick(output, config.model.output, "model.output").sum()]
        else:
            results = [term.total for term in forward(trial, model, pair, len(rows), None, subset).terms]
    guard = onednn_guard.install()
    before = guard.diverted_calls
    torch.autograd.backward([result for result in results if result.requires_grad])
    # Under bfloat16 the convolutions of training take other kernels than those of this float32 pass.
    return Verdict.UNSAFE if guard.diverted_calls > before and train.precision == "float32" else Verdict.SUITS

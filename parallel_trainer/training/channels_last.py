"""Decides once for an experiment, and never by timing, whether its convolutions are laid out channels last.

That layout is faster, but it moves bits, and a model that calls `.view` on a feature map fails under it.
"""

import os
from dataclasses import replace

import torch

from parallel_trainer.environment import die_with_parent
from parallel_trainer.parts.library import takes
from parallel_trainer.seeds import Purpose
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model_edits import convolutions
from parallel_trainer.training.passes import forward, pick
from parallel_trainer.training.stepping import step_through
from parallel_trainer.training.work import Subset

_SUITS, _FAILS = 0, 1
_MOST_TRIES = 3


def suits_channels_last(fold: Fold) -> bool:
    """Tell whether the model has 2-D convolutions, and takes two rows forward and backward with them so."""
    shapes, model = fold.trial.source.description.input_shapes, fold.config.model
    steps_weights = fold.trial.constraint or fold.trial.optimizer  # other code that may call .view on a weight
    if steps_weights or all(len(shape) < 2 for shape in shapes):
        return False
    if model.is_built_in:
        return model.name in ("cnn", "resnet") and bool(convolutions(fold.build_model()))
    # In a child, so that neither a crash nor a side effect of the trial reaches the run.
    for _ in range(_MOST_TRIES):
        if (child := os.fork()) == 0:
            status = _FAILS
            try:
                die_with_parent()
                for descriptor in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
                status = _SUITS if _passes_trial(fold) else _FAILS
            finally:
                os._exit(status)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) in (_SUITS, _FAILS):
            return status == _SUITS
    return False


def _passes_trial(fold: Fold) -> bool:
    train = fold.config.train.model_copy(update={"channels_last": True})
    config, rows = fold.config.model_copy(update={"train": train}), fold.rows.train[:2]
    trial = replace(fold.trial, config=config)
    fold = replace(fold, trial=trial, scalings=trial.source.fit(rows))
    if not convolutions(model := fold.build_model()):
        return False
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
    torch.autograd.backward([result for result in results if result.requires_grad])
    return True

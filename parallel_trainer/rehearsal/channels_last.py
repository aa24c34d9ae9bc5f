"""Decides once for an experiment, and never by timing, whether its convolutions are laid out channels last.

That layout is faster, but it moves bits, and a model that calls `.view` on a feature map fails under it.
"""

from dataclasses import replace
from enum import Enum, auto

import torch

from parallel_trainer.parts.loader import takes
from parallel_trainer.processes.forked_call import call_in_fork
from parallel_trainer.rehearsal.passes import whole_pass
from parallel_trainer.seeds import Purpose
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model import onednn_guard
from parallel_trainer.training.model.calls import pick, step_through
from parallel_trainer.training.model.edits import convolutions
from parallel_trainer.training.protocol import Shard, Subset
from parallel_trainer.training.shard.forward import Given


class Verdict(Enum):
    WORKS = auto()
    NOT_USABLE = auto()  # the model has no 2-D convolution, or fails in that layout
    MEETS_FAULT = auto()  # in float32 it has a convolution that `onednn_guard` must divert


def try_channels_last(fold: Fold) -> Verdict:
    """Take two rows forward and backward, with the model's 2-D convolutions channels last."""
    shapes, part = fold.trial.source.description.input_shapes, fold.config.model
    # Such code may call .view on a weight.
    if fold.trial.runs_code_on_weights or all(len(shape) < 2 for shape in shapes):
        return Verdict.NOT_USABLE
    if part.is_built_in:
        layers = convolutions(fold.build_model()) if part.name in ("cnn", "resnet") else []
        if not any(map(onednn_guard.may_divert, layers)):
            return Verdict.WORKS if layers else Verdict.NOT_USABLE
    return call_in_fork(lambda: _try_two_rows(fold), fold.config.workers.timeout_seconds) or Verdict.NOT_USABLE


def _try_two_rows(fold: Fold) -> Verdict:
    train = fold.config.train.model_copy(update={"channels_last": True})
    config, rows = fold.config.model_copy(update={"train": train}), fold.rows.train[:2]
    trial = replace(fold.trial, config=config)
    fold = replace(fold, trial=trial, scalings=trial.source.fit(rows))
    if not convolutions(model := fold.build_model()):
        return Verdict.NOT_USABLE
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
            given, shard = Given(*pair, None, len(rows)), Shard(subset, 1, 0, 0, 1, rows)
            passes = [whole_pass(fold, model, given, shard._replace(phase=at)) for at in range(len(trial.losses))]
            results = [term.total for done in passes for term in done.terms]
    guard = onednn_guard.install()
    before = guard.diverted_calls
    torch.autograd.backward([result for result in results if result.requires_grad])
    return Verdict.MEETS_FAULT if guard.diverted_calls > before else Verdict.WORKS

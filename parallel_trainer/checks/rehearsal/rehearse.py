"""Rehearses trials: one batch through the engine and through plain PyTorch, in a process that is then thrown away."""
# MERGED-DOC """Decides once for an experiment, and never by timing, whether its convolutions are laid out channels last.
# MERGED-DOC
# MERGED-DOC That layout is faster, but it moves bits, and a model that calls `.view` on a feature map fails under it.
# MERGED-DOC """

import math
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

import torch
from torch import nn

from parallel_trainer.checks.findings import Findings
from parallel_trainer.checks.rehearsal import model_state
from parallel_trainer.checks.rehearsal.batch import SampleBatch, check_items_repeat, rehearsal_fold, sample_batch
from parallel_trainer.checks.rehearsal.meanings import watched_step
from parallel_trainer.checks.rehearsal.model_state import check_own_steps
from parallel_trainer.checks.rehearsal.one_shard import check_one_shard
from parallel_trainer.checks.rehearsal.passes import EngineModel, PlainModel, whole_pass
from parallel_trainer.checks.rehearsal.sharding import (
    check_evaluation_shards,
    check_joinable,
    check_training_shards,
    silence_layers,
)
from parallel_trainer.engine.cuda import determinism
from parallel_trainer.processes.forked_call import call_in_fork
from parallel_trainer.runtime.calls import pick, step_through, takes
from parallel_trainer.support import private_api, user_code
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.seeds import Purpose
from parallel_trainer.support.text import counted
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.model import onednn_guard
from parallel_trainer.training.model.edits import convolutions
from parallel_trainer.training.passes.forward import Given
from parallel_trainer.training.types import hooks
from parallel_trainer.training.types.shards import Shard, Subset

# Shards, and rows in each. An odd number of rows is seldom the size of another axis.
_SMALL_MODEL, _LARGE_MODEL = (4, 7), (2, 3)
_LARGE_PARAMETERS, _LARGE_INPUT = 2**20, 2**10

Imports = dict[Path, tuple[str, bytes]]


class _FailsAnyway(Exception):
    """Plain PyTorch fails on a shard. So will training, which gives the whole error."""


def needs_rehearsal(trial: Trial) -> bool:
    """The built-in parts are compared with PyTorch by the tests."""
    keys = ("model", "loss", "phases", "metrics", "data")
    parts = [part for key, part in trial.config.parts() if key.startswith(keys)]
    return bool(trial.config.model.frozen) or not all(part.is_built_in for part in parts)


def rehearse(folds: Sequence[Fold], gpu: str | None) -> list[Findings]:
    """Return the findings for each fold's trial. The user's files that the passes import join `user_code`."""
    if not folds:
        return []
    answer = call_in_fork(lambda: _in_child(folds, gpu), folds[0].config.workers.timeout_seconds * len(folds))
    if answer is None and len(folds) > 1:
        return [rehearse([fold], gpu)[0] for fold in folds]
    if answer is None:
        findings = Findings()
        findings.could_not_check("its process crashed, or took longer than workers.timeout_seconds")
        return [findings]
    for path, (name, content) in answer[1].items():
        user_code.imported.setdefault(path, name)
        user_code.contents.setdefault(path, content)
    return answer[0]


def rehearse_here(fold: Fold) -> Findings:
    """In a process that may have threads, and so cannot fork. What the user's code does to its globals stays."""
    with torch.compiler.set_stance("default") if "torch._dynamo" in sys.modules else nullcontext():
        return _rehearse(fold, None)


def _in_child(folds: Sequence[Fold], gpu: str | None) -> tuple[list[Findings], Imports]:
    hooks.active = None
    findings = [_rehearse(fold, gpu) for fold in folds]
    return findings, {path: (name, user_code.content(path)) for path, name in user_code.imported.items()}


def _rehearse(fold: Fold, gpu: str | None) -> Findings:
    """Code that fails on a few rows on the CPU may need the GPU, which takes a second to start, or the whole batch."""
    for device, is_cut_down in dict.fromkeys([(None, True), (gpu, True), (gpu, False)]):
        findings = Findings()
        try:
            check_items_repeat(fold, findings)
            _compare(rehearsal_fold(fold), findings, device, is_cut_down=is_cut_down)
            break
        except Exception as error:
            if findings.refusal:
                break
            if isinstance(error, InputError | _FailsAnyway):
                findings.notes.append("The rehearsal could not check this trial, whose code fails on its first batch.")
            else:
                first_line = str(error).partition("\n")[0]
                findings.could_not_check(f"{type(error).__name__}: {first_line[:200].rstrip('.')}")
    return findings


def _compare(fold: Fold, findings: Findings, device: str | None, *, is_cut_down: bool) -> None:
    if device is not None:
        determinism.use_deterministic_gpu(torch.device(device))
    model = fold.build_model()
    if device is not None:  # TF32's rounding would hide differences
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    is_compiled = _run_uncompiled(model, findings)
    model_state.check_as_built(fold.trial, model, findings)
    plain, batch = PlainModel(fold, model, device), sample_batch(fold, _size(fold, model) if is_cut_down else None)
    batches = [batch.in_phase(phase) for phase in range(len(fold.config.phases) or 1)]
    shards = [own.shards[0]._replace(shards_in_batch=1) for own in batches]
    if fold.config.joins_shards:
        check_joinable(plain, batch.shards[0], findings)
    try:
        expected = [watched_step(plain, shard, findings) for shard in shards]
    except Exception as error:
        raise _FailsAnyway from error
    model_state.check_buffers(plain, expected[0], findings)
    scored = batch.for_evaluation()
    evaluated = watched_step(plain, scored.whole._replace(rows=scored.whole.rows[: _SMALL_MODEL[1]]), findings)
    check_own_steps(plain, expected, evaluated, findings)
    if findings.refusal:
        return
    if not all(step.is_finite for step in expected):
        raise FloatingPointError("the loss or a gradient is not finite")
    engine = EngineModel(fold, fold.build_model(), device)
    if not all(
        check_one_shard(plain, own, engine, shard, findings) for own, shard in zip(expected, shards, strict=True)
    ):
        return
    _compare_shards(plain, engine, batches, findings, without_transform=is_cut_down)
    if not findings.warnings:
        findings.notes.append(
            f"Rehearsal: {counted(batch.whole.rows, 'row')} in {counted(batch.shards, 'shard')} give plain PyTorch's "
            f"loss, gradients and buffers{' (both uncompiled)' * is_compiled}."
        )


def _compare_shards(
    plain: PlainModel, engine: EngineModel, batches: list[SampleBatch], findings: Findings, *, without_transform: bool
) -> None:
    fold = plain.fold
    if without_transform:  # it is meant to see one shard at a time
        plain.fold = engine.fold = replace(fold, trial=replace(fold.trial, transform=None))
    for module in (plain.module, engine.module):
        silence_layers(module)
    for batch in batches:
        if len(batch.shards) > 1:
            check_training_shards(plain, engine, batch, findings)
    is_cut = max(len(fold.rows.held_out), len(fold.rows.inner)) > fold.config.evaluation.shard_size
    if is_cut and len(batches[0].whole.rows) > 1 and not fold.config.is_streaming:
        check_evaluation_shards(plain, batches[0].for_evaluation(), findings)


def _run_uncompiled(model: nn.Module, findings: Findings) -> bool:
    """Compiling takes seconds. Returns whether the model has compiled layers."""
    if "torch._dynamo" not in sys.modules:
        return False
    torch.compiler.set_stance("force_eager")
    compiled = [layer for layer in model.modules() if private_api.is_compiled(layer)]
    findings.has_compiled_batch_norm = any(
        isinstance(inner, private_api.batch_norm_class()) for layer in compiled for inner in layer.modules()
    )
    return bool(compiled)


def _size(fold: Fold, model: nn.Module) -> tuple[int, int]:
    values = sum(map(math.prod, fold.trial.source.description.input_shapes))
    is_large = values > _LARGE_INPUT or sum(parameter.numel() for parameter in model.parameters()) > _LARGE_PARAMETERS
    return _LARGE_MODEL if is_large else _SMALL_MODEL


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
            output = step_through(config.sequences, model, frames, None, carries=takes(model.forward, "state"))[0]
            results = [pick(output, config.model.output, "model.output").sum()]
        else:
            given, shard = Given(*pair, None, len(rows)), Shard(subset, 1, 0, 0, 1, rows)
            passes = [whole_pass(fold, model, given, shard._replace(phase=at)) for at in range(len(trial.losses))]
            results = [term.total for done in passes for term in done.terms]
    guard = onednn_guard.install()
    before = guard.diverted_calls
    torch.autograd.backward([result for result in results if result.requires_grad])
    return Verdict.MEETS_FAULT if guard.diverted_calls > before else Verdict.WORKS

"""Rehearses a trial: one batch through the engine and through plain PyTorch, and what differs between them."""

import math
import sys

import torch
from torch import nn

from parallel_trainer.checks.findings import Findings
from parallel_trainer.checks.rehearsal import model_state
from parallel_trainer.checks.rehearsal.batch import check_items_repeat, rehearsal_fold, sample_batch
from parallel_trainer.checks.rehearsal.meanings import watched_step
from parallel_trainer.checks.rehearsal.one_shard import check_one_shard
from parallel_trainer.checks.rehearsal.passes import EngineModel, PlainModel
from parallel_trainer.checks.rehearsal.sharding import settle_cuts
from parallel_trainer.engine.cuda import determinism
from parallel_trainer.parts.object_digest import object_digest
from parallel_trainer.support import private_api
from parallel_trainer.support.errors import InputError, lacks_memory
from parallel_trainer.support.text import counted
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.model.batch_norm import batch_norm_layers

# Shards, and rows in each. An odd number of rows is seldom the size of another axis.
_SMALL_MODEL, _LARGE_MODEL = (4, 7), (2, 3)
_LARGE_PARAMETERS, _LARGE_INPUT = 2**20, 2**10


class _FailsAnyway(Exception):
    """Plain PyTorch fails on a shard. So will training, which gives the whole error."""


def needs_rehearsal(trial: Trial) -> bool:
    """The built-in parts are compared with PyTorch by the tests."""
    keys = ("model", "loss", "phases", "metrics", "data")
    parts = [part for key, part in trial.config.parts() if key.startswith(keys) and key != "data.preprocess"]
    return bool(trial.config.model.frozen) or not all(part.is_built_in for part in parts)


def rehearse(fold: Fold, gpu: str | None) -> Findings:
    """Code that fails on a few rows on the CPU may need the GPU, which takes a second to start, or the whole batch."""
    for device, is_cut_down in dict.fromkeys([(None, True), (gpu, True), (gpu, False)]):
        findings = Findings.of(fold.trial)
        try:
            check_items_repeat(fold, findings)
            _compare(rehearsal_fold(fold), findings, device, is_cut_down=is_cut_down)
            break
        except Exception as error:
            cause = error.__cause__ if isinstance(error, _FailsAnyway) else error
            if isinstance(cause, Exception) and lacks_memory(cause) and is_cut_down:
                raise cause from None  # with more memory, it might have inferred other settings
            if isinstance(cause, InputError) and cause.key == "train.portable":
                raise cause from None
            if findings.ends_the_rehearsal:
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
        determinism.set_tf32(for_cudnn=False)
    is_compiled, findings.has_batch_norm = _run_uncompiled(model), bool(batch_norm_layers(model))
    built = None if fold.config.model.is_built_in else model_state.weights_digest(model)
    model_state.check_as_built(fold.trial, model, findings)
    limits = _sample_size(fold, model) if is_cut_down else None
    plain, batch = PlainModel(fold, model, device), sample_batch(fold, limits)
    batches = [batch.in_phase(phase) for phase in range(len(fold.config.phases) or 1)]
    # BatchNorm refuses a single row that is a whole batch.
    shards = [
        (own.shards[0] if len(own.shards[0].rows) > 1 else own.whole)._replace(shards_in_batch=1) for own in batches
    ]
    try:
        expected = [watched_step(plain, shard, findings) for shard in shards]
    except Exception as error:
        raise _FailsAnyway from error
    model_state.check_buffers(plain, expected[0], findings)
    scored = batch.for_evaluation()
    evaluated = watched_step(plain, scored.whole._replace(rows=scored.whole.rows[: _SMALL_MODEL[1]]), findings)
    model_state.check_own_steps(plain, expected, evaluated, findings)
    if findings.ends_the_rehearsal:
        return
    if not all(step.is_finite for step in expected):
        raise FloatingPointError("the loss or a gradient is not finite")
    model = fold.build_model()
    repeats = built == model_state.weights_digest(model)  # which a buffer that is left empty would not
    engine = EngineModel(fold, model, device)
    if not all(
        check_one_shard(plain, own, engine, shard, findings) for own, shard in zip(expected, shards, strict=True)
    ):
        return
    if built and repeats:
        place = repr((fold.config.seed, fold.id, device, is_cut_down, object_digest(fold.rows.train)))
        findings.initial_weights = place, object_digest([built, [step.gradients for step in expected]])
    has_scalar = any(step.has_scalar for step in (*expected, evaluated))
    batch = settle_cuts(plain, engine, limits, findings, has_scalar=has_scalar, is_compiled=is_compiled)
    if not (findings.warnings or findings.refusal):
        apart = ", but for BatchNorm by shard" * (findings.has_batch_norm and fold.config.train.batch_norm == "shard")
        findings.notes.append(
            f"Rehearsal: {counted(batch.whole.rows, 'row')} in {counted(batch.shards, 'shard')} give plain PyTorch's "
            f"loss, gradients and buffers{' (both uncompiled)' if is_compiled else ''}{apart}."
        )


def _run_uncompiled(model: nn.Module) -> bool:
    """Compiling takes seconds. Returns whether the model has compiled layers."""
    if "torch._dynamo" not in sys.modules:
        return False
    torch.compiler.set_stance("force_eager")
    return any(map(private_api.is_compiled, model.modules()))


def _sample_size(fold: Fold, model: nn.Module) -> tuple[int, int]:
    values = sum(map(math.prod, fold.trial.source.description.input_shapes))
    is_large = values > _LARGE_INPUT or sum(parameter.numel() for parameter in model.parameters()) > _LARGE_PARAMETERS
    return _LARGE_MODEL if is_large else _SMALL_MODEL

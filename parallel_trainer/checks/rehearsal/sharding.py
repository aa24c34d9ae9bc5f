"""Settles how a trial's rows are cut, so that it gives what plain PyTorch gives on all of them at once.

A loss that is no sum over rows gets the joined outputs. What cannot be joined is not cut or, if the config cuts it, is
refused.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.checks.findings import Findings
from parallel_trainer.checks.rehearsal.batch import SampleBatch, sample_batch, with_seeds_by_shard
from parallel_trainer.checks.rehearsal.doubts import doubt_about_cutting, transform_mixes_rows
from parallel_trainer.checks.rehearsal.noise import WithoutNoise, silence_batch_norm, silence_dropout
from parallel_trainer.checks.rehearsal.passes import (
    EngineModel,
    PlainModel,
    Step,
    are_close,
    are_equal,
    differing_buffers,
    differing_gradients,
    differing_terms,
    mean_of,
)
from parallel_trainer.checks.rehearsal.work import Counter, count_work, default_cut, uncut
from parallel_trainer.objectives.terms import Totals, add_totals
from parallel_trainer.support.errors import lacks_memory
from parallel_trainer.support.text import listing
from parallel_trainer.training.gradients.batch import Disagreement
from parallel_trainer.training.gradients.whole_batch_loss import HeldOutLoss
from parallel_trainer.training.passes.pieces import CannotJoin, Piece, is_by_row, joined, piece_of
from parallel_trainer.training.passes.shard import joins_batch_norm
from parallel_trainer.training.types.shards import Shard, Subset

_MOST_VALUES = 2**28  # that one call in evaluation may make
_MOST_ROWS = 8192  # of a shard in evaluation
_MIXED = "a row's output depends on the other rows"
_RANDOM = "it draws random numbers in a way that cannot be switched off"


def settle_cuts(
    plain: PlainModel,
    engine: EngineModel,
    limits: tuple[int, int] | None,
    findings: Findings,
    *,
    has_scalar: bool,
    is_compiled: bool,
) -> SampleBatch:
    """Return the rows that were compared. The models are of no further use."""
    with_transform = plain.fold
    if limits is not None:  # it is meant to see one shard at a time
        plain.fold = engine.fold = replace(plain.fold, trial=replace(plain.fold.trial, transform=None))
    _fill_zeros(plain, engine)
    batch = sample_batch(plain.fold, limits)
    _settle_loss(plain, engine, batch, findings, has_scalar=has_scalar)
    if findings.refusal:
        return batch
    if "train.shard_size" not in findings.declared:
        obstacle = None
        if is_compiled and joins_batch_norm(engine.fold, engine.flat_model):
            obstacle = "compiled code would have to stop at each BatchNorm layer"
        elif transform_mixes_rows(with_transform, batch.whole):
            obstacle = "data.transform mixes rows"
        batch = _choose_cut(plain, engine, limits, findings, obstacle) or batch
    elif len(batch.shards) > 1:
        _check_given_cut(plain, engine, batch, findings)
    if not plain.fold.config.is_streaming:
        _settle_evaluation(plain, batch.for_evaluation(), findings)
    return batch


def _fill_zeros(plain: PlainModel, engine: EngineModel) -> None:
    """A layer that begins at zero would hide what comes before it."""
    generator = torch.Generator().manual_seed(0)
    for ours, theirs in zip(plain.module.parameters(), engine.module.parameters(), strict=True):
        if ours.requires_grad and ours.is_floating_point() and not ours.any():
            values = torch.empty(ours.shape).uniform_(0.01, 0.1, generator=generator)
            ours.detach().copy_(values)
            theirs.detach().copy_(values)


def _set(plain: PlainModel, engine: EngineModel, key: str, value: Any) -> None:
    trial = replace(plain.fold.trial, config=plain.fold.config.with_values({key: value}))
    plain.fold = engine.fold = replace(plain.fold, trial=trial)


def _settle_loss(
    plain: PlainModel, engine: EngineModel, batch: SampleBatch, findings: Findings, *, has_scalar: bool
) -> None:
    config = plain.fold.config
    if config.loss is None or config.loss.is_built_in or config.sequences:
        return
    if "loss.whole_batch" in findings.declared and not config.joins_shards:
        return
    differs, pieces = False, list[Piece]()
    for halves in (batch.halved(), batch.for_evaluation()):
        with WithoutNoise(batch_statistics=True):
            whole, parts = plain.step(halves.whole), [plain.step(shard) for shard in halves.shards]
            try:
                if not config.joins_shards and _reads_more_than_it_is_given(engine, halves.whole, whole):
                    return
                pieces = [piece_of(p.output, p.target, len(s.rows)) for p, s in zip(parts, halves.shards, strict=True)]
                pieces = [Piece(len(halves.whole.rows), pieces[0].form, joined(pieces))]
                totals = _joined_loss(engine, halves.whole.subset, halves.whole.rows, pieces[0])
            except Exception as error:
                if lacks_memory(error):
                    raise
                if config.joins_shards:
                    findings.refuse(_refusal_to_join(error), "loss")
                return
        differs |= bool(differing_terms(totals, _added(parts)))
    if (has_scalar or differs) and not config.joins_shards:
        cause = "gives one number" if has_scalar else "couples rows"
        findings.settle("loss.whole_batch", True, f"The loss {cause}, so it sees the outputs of all shards together")
        _set(plain, engine, "loss.whole_batch", True)
    if plain.fold.config.joins_shards and config.loss.max_rows is None:
        findings.settings["loss.max_rows"] = _most_rows_of_loss(engine, batch.whole.rows, pieces[0])


def _reads_more_than_it_is_given(engine: EngineModel, shard: Shard, step: Step) -> bool:
    """Other rows have passed since `step`, and have overwritten anything that the model leaves for the loss."""
    piece = piece_of(step.output, step.target, len(shard.rows))
    return bool(differing_terms(_joined_loss(engine, shard.subset, shard.rows, piece), step.totals))


def _refusal_to_join(error: Exception) -> str:
    reason = str(error) if isinstance(error, CannotJoin) else f"the loss then raises {_named(error)}"
    return (
        f"loss.whole_batch joins the shards' outputs and targets along their first axis, but {reason}. Give tensors "
        "of one shape, with a row for each row of the data: pad all shards to one length, and give two views as a "
        "pair, and not concatenated. Compare rows with each other in the loss, and not in the model."
    )


def _joined_loss(engine: EngineModel, subset: int, rows: np.ndarray, piece: Piece) -> Totals:
    loss = HeldOutLoss(engine.fold, engine.flat_model, subset)
    loss.add(rows, piece)
    return {name: total for name, total in loss.totals().items() if total[1]}


def _most_rows_of_loss(engine: EngineModel, rows: np.ndarray, piece: Piece) -> int | None:
    """Return None, for the default, if what the loss makes grows faster than its rows, as a matrix of pairs does."""
    counts = []
    for times in (1, 2, 3):
        arrays = [np.concatenate([one] * times) if is_by_row([one], [piece]) else one for one in piece.arrays]
        with WithoutNoise(batch_statistics=True), Counter() as counter:
            _joined_loss(engine, Subset.HELD_OUT, np.tile(rows, times), Piece(piece.rows * times, piece.form, arrays))
        counts.append(counter.values)
    if counts[2] - counts[1] > counts[1] - counts[0]:
        return None
    return max(2, engine.fold.config.evaluation.shard_size, _rows_that_fit((counts[1] - counts[0]) / piece.rows))


def _rows_that_fit(values_per_row: float) -> int:
    return 1 << int(math.log2(max(1, _MOST_VALUES / max(1, values_per_row))))


def _choose_cut(
    plain: PlainModel, engine: EngineModel, limits: tuple[int, int] | None, findings: Findings, obstacle: str | None
) -> SampleBatch | None:
    """Return the rows that were compared, if the batch is cut."""
    cut, batch = default_cut(plain), None
    if cut.rows < plain.fold.config.train.batch_size:
        _set(plain, engine, "train.shard_size", cut.rows)
        batch = sample_batch(plain.fold, limits)
        doubts = [doubt_about_cutting(plain, own.whole) for own in _phases(plain, batch)]
        reason = _why_not_cut(plain, engine, batch) or next((own.reason for own in doubts if own), obstacle)
        if reason is not None:
            cut, batch = uncut(plain, reason), None
    findings.settle("train.shard_size", *cut)
    return batch


def _check_given_cut(plain: PlainModel, engine: EngineModel, batch: SampleBatch, findings: Findings) -> None:
    doubts = [doubt_about_cutting(plain, own.whole) for own in _phases(plain, batch)]
    reason = _why_not_cut(plain, engine, batch) or next((own.reason for own in doubts if own and own.is_certain), None)
    if reason == _RANDOM:
        findings.could_not_check(reason)
    elif reason is not None:
        fix = "Remove train.shard_size, and batches stay whole."
        config = plain.fold.config
        if reason.startswith('"') and not (config.has_built_in_loss or config.joins_shards):
            fix += " If that is a weighted or masked mean, you can instead return the pair (sum, weight)."
        findings.fault(f"A batch cannot be cut into shards, since {reason}. {fix}", "train.shard_size")


def _phases(plain: PlainModel, batch: SampleBatch) -> list[SampleBatch]:
    return [batch.in_phase(phase) for phase in range(len(plain.fold.config.phases) or 1)]


def _why_not_cut(plain: PlainModel, engine: EngineModel, batch: SampleBatch) -> str | None:
    batches, by_batch = _phases(plain, batch), plain.fold.config.train.batch_norm != "shard"
    takes_turns = plain.fold.config.joins_shards or joins_batch_norm(engine.fold, engine.flat_model)
    for own in batches if takes_turns else ():
        if reason := _follows_turns(engine, own):
            return reason
    for module in (plain.module, engine.module):
        silence_dropout(module)
    if by_batch:
        differences = [_difference(plain, engine, own, batch_statistics=True) for own in batches]
        if reason := next((own for own in differences if own and not own.startswith("the gradient")), None):
            return reason
        if not any(differences):
            return None
    # On a few rows, many BatchNorm layers magnify rounding until the gradients differ. So those are left out.
    for module in (plain.module, engine.module):
        silence_batch_norm(module)
    return next(filter(None, (_difference(plain, engine, own, batch_statistics=False) for own in batches)), None)


def _follows_turns(engine: EngineModel, batch: SampleBatch) -> str | None:
    """While a shard waits for the others, they must overwrite nothing of its own."""
    fold, engine.fold = engine.fold, with_seeds_by_shard(engine.fold)
    forwards, backwards = _cut_step(engine, batch), _cut_step(engine, batch, backwards=True)
    engine.fold = fold
    if isinstance(forwards, str) or isinstance(backwards, str):
        return forwards if isinstance(forwards, str) else str(backwards)
    if not forwards.is_finite or (are_equal(forwards, backwards) and repr(forwards.totals) == repr(backwards.totals)):
        return None
    return "the model keeps something in an attribute during its forward pass, which another shard would overwrite"


def _cut_step(engine: EngineModel, batch: SampleBatch, *, backwards: bool = False) -> Step | str:
    """Return the step, or why there is none."""
    try:
        return engine.step(batch.shards, backwards=backwards)
    except CannotJoin as refusal:
        return str(refusal)
    except Disagreement:
        return "its shards reach different BatchNorm layers"
    except Exception as error:
        if lacks_memory(error):
            raise
        return f"a shard raises {_named(error)}"


def _difference(plain: PlainModel, engine: EngineModel, batch: SampleBatch, *, batch_statistics: bool) -> str | None:
    with WithoutNoise(batch_statistics=batch_statistics):
        whole = plain.step(batch.whole)
        if not whole.is_finite:
            raise FloatingPointError("the loss or a gradient is not finite")
        sharded = _cut_step(engine, batch)
        if isinstance(sharded, str):
            return _RANDOM if _is_noisy(plain, batch, whole) else sharded
        terms, gradients = differing_terms(whole.totals, sharded.totals), differing_gradients(whole, sharded)
        buffers = differing_buffers(whole.buffers, sharded.buffers)
        if not (terms or gradients or buffers):
            return None
        if _is_noisy(plain, batch, whole):
            return _RANDOM
    with WithoutNoise(batch_statistics=False):
        if (terms or gradients) and _mixes_rows(plain.step(batch.whole), [plain.step(one) for one in batch.shards]):
            return _MIXED
    if terms:
        ours, theirs = (mean_of(step.totals, terms[0]) for step in (sharded, whole))
        return f'"{terms[0]}" is {ours:.5g} in shards and {theirs:.5g} on the same rows together'
    if buffers:
        return f"the update of the buffer {listing(buffers)} depends on the rows"
    return f"the gradient of {listing(gradients)} is another in shards"


def _settle_evaluation(plain: PlainModel, batch: SampleBatch, findings: Findings) -> None:
    fold, size = plain.fold, plain.fold.config.evaluation.shard_size
    with WithoutNoise(batch_statistics=True):
        whole, parts = plain.step(batch.whole), [plain.step(shard) for shard in batch.shards]
        terms = [] if fold.config.joins_shards else differing_terms(whole.totals, _added(parts))
        mixes = _mixes_rows(whole, parts)
        if not whole.is_finite or not (terms or mixes) or _is_noisy(plain, batch, whole):
            return
    cause = _MIXED if mixes else f'"{terms[0]}" is no plain mean over the rows'
    if "evaluation.shard_size" not in findings.declared:
        size = max(size, min(_MOST_ROWS, _rows_that_fit(count_work(plain).values)))
        findings.settle("evaluation.shard_size", size, f"Up to {size:,} rows are evaluated together, since {cause}")
    if max(len(fold.rows.held_out), len(fold.rows.inner)) > size:
        findings.warn(
            f"The held-out scores follow evaluation.shard_size, which is {size:,}, since {cause}. To score a fold's "
            "rows together, raise it."
        )


def _added(parts: Sequence[Step]) -> Totals:
    totals: Totals = {}
    for part in parts:
        add_totals(totals, part.totals)
    return totals


def _is_noisy(plain: PlainModel, batch: SampleBatch, whole: Step) -> bool:
    other = plain.step(batch.whole._replace(batch=1))
    differs = differing_terms(whole.totals, other.totals) or differing_gradients(whole, other)
    return bool(differs) or _mixes_rows(whole, [other])


def _mixes_rows(whole: Step, parts: Sequence[Step]) -> bool:
    outputs = [part.output for part in parts]
    if not all(isinstance(one, Tensor) and one.ndim for one in [whole.output, *outputs]):
        return False
    return len({one.shape[1:] for one in outputs}) == 1 and not are_close(whole.output, torch.cat(outputs))


def _named(error: Exception) -> str:
    return f"{type(error).__name__} ({str(error).partition(chr(10))[0][:200].rstrip('.')})"

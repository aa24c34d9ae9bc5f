"""Compares the engine with plain PyTorch, and says why they differ.

On a single shard they must agree, and do so every time. Cutting a batch into shards must then change neither its loss,
its gradients nor the buffers, once the differences that the docs promise are taken out of the forward pass.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from parallel_trainer.checks.findings import Findings
from parallel_trainer.checks.rehearsal import model_state
from parallel_trainer.checks.rehearsal.batch import SampleBatch
from parallel_trainer.checks.rehearsal.passes import (
    EngineModel,
    PlainModel,
    Step,
    are_close,
    differing_buffers,
    differing_gradients,
    differing_terms,
    mean_of,
)
from parallel_trainer.config.built_in import LOGGED
from parallel_trainer.objectives.terms import Totals, add_totals
from parallel_trainer.support import private_api
from parallel_trainer.support.nested import leaves
from parallel_trainer.support.text import listing
from parallel_trainer.training.model.edits import dropout_rates, keep_in_eval_mode
from parallel_trainer.training.types.shards import Shard

_LATE_COUNTS = 63 * 10**8 - 1, 63 * 10**8  # a multiple of most periods, for a count that is raised first or last
_PURE = "Keep it in a buffer of the model, or derive it from the epoch in the model's set_epoch."
_SUMMED = (
    "It is a sum over the rows, and a scalar is taken as their mean, so its scale follows the shard's size. Return "
    "the mean, or a value for each row."
)
_WEIGHTED_MEAN = (
    "If it is a weighted or masked mean, return the pair (sum, weight) instead: a scalar is taken as a plain "
    "mean over rows."
)
_UNEVEN_WEIGHT = (
    "The shards' weights do not add up to the batch's. If a count is clamped to 1, or has a little added, let it be 0: "
    "the trainer passes over such a shard. If it counts pairs of rows, each row meets only its own shard."
)
_COUPLED = "If it couples rows, as in-batch negatives do, each row meets only its own shard."
_WHOLE_BATCH = "Set loss.whole_batch to true, and it sees them all."
_MIXED = "A row's output depends on the other rows, and it meets only those of its own shard."
_ONE_SHARD = (
    "Set train.shard_size to train.batch_size to avoid that, and feed the workers with train.batches_per_round."
)
_ONE_EVALUATION_SHARD = "Set evaluation.shard_size to the number of held-out rows to avoid that."
_RANDOM = "it draws random numbers in a way that cannot be switched off"


def check_one_shard(plain: PlainModel, expected: Step, engine: EngineModel, shard: Shard, findings: Findings) -> bool:
    """`expected` is the step of `plain` on the shard. Returns whether it makes sense to compare more."""
    first = _repeatable_step(engine, shard, findings)
    if first is None:
        return False
    differences = [
        *(f'"{name}"' for name in differing_terms(expected.totals, first.totals)),
        *(f"the gradient of {name}" for name in differing_gradients(expected, first)),
        *differing_buffers(expected.buffers, first.buffers),
    ]
    if differences and plain.inner_backward:
        findings.refuse(
            "The forward pass calls backward() itself, and that gradient would be divided by the shard's rows. Return "
            "all losses instead, as their sum or as a dict. For a gradient of the inputs, use torch.autograd.grad.",
            "model",
        )
    elif differences:
        findings.fault(
            f"The trainer and plain PyTorch differ in {listing(differences)}, on the same rows and from the same "
            "seed. Look for a generator without a seed, a hook on a gradient, state that is kept from the first call, "
            "or state that two models share.",
            "model",
        )
    else:
        _check_skipped_updates(plain, engine, expected, findings)
    return not differences


def _repeatable_step(engine: EngineModel, shard: Shard, findings: Findings) -> Step | None:
    trial = engine.fold.trial
    steps, buffers, attributes = [], [], []
    if not (trial.config.model.is_built_in or trial.config.sequences):  # what a first call leaves behind must not count
        engine.step([shard._replace(rows=engine.fold.rows.train[-len(shard.rows) :])])
    for _ in range(2):
        steps.append(engine.step([shard]))
        buffers.append(model_state.loss_buffers(trial, engine.module))
        attributes.append(model_state.attributes(trial, engine.module))
    first, second = steps
    repeats = _are_equal(first, second)
    own_buffers, state = model_state.changed(*buffers), model_state.changed(*attributes)
    if own_buffers and not repeats:
        message = f"The loss updates its buffer {listing(own_buffers)}, of which each worker would have its own."
        findings.refuse(f"{message} Move the loss into the model, and set loss to model.", "loss")
    elif state := [*(f"loss.{name}" for name in own_buffers), *state]:
        problem = f"Each forward pass changes {listing(state)}, which is neither shared between workers nor saved"
        if repeats and not _follows_counters(engine, shard, first, state):
            findings.notes.append(f"{problem}. The loss and the gradients do not follow it.")
        else:
            effect = "The result follows it, so it would change with the number of workers, and once it is saved."
            findings.fault(f"{problem}. {effect} {_PURE}", "model")
    elif not repeats:
        findings.fault(
            "The same rows and the same seed gave two results, so this run could not be repeated. Look for a generator "
            "without a seed, or for state that outlives a call. verify finds the part that has it.",
            "model",
        )
    return first if repeats else None


def _follows_counters(engine: EngineModel, shard: Shard, expected: Step, state: Sequence[str]) -> bool:
    """A count may matter only later on, as when a warm-up ends, or at every hundredth call."""
    found = [
        (owner, name, getattr(owner, name))
        for owner, name in model_state.counters(engine.fold.trial, engine.module, state)
    ]
    try:
        for count in _LATE_COUNTS if found else ():
            for owner, name, value in found:
                setattr(owner, name, type(value)(count))
            if not _are_equal(expected, engine.step([shard])):
                return True
    finally:
        for owner, name, value in found:
            setattr(owner, name, value)
    return False


def _are_equal(first: Step, second: Step) -> bool:
    return _trained(first.totals) == _trained(second.totals) and all(
        torch.equal(gradient, second.gradients.get(name, gradient)) for name, gradient in first.gradients.items()
    )


def _trained(totals: Totals) -> Totals:
    return {name: total for name, total in totals.items() if not name.startswith(LOGGED)}


def _check_skipped_updates(plain: PlainModel, engine: EngineModel, step: Step, findings: Findings) -> None:
    """Warn of the buffers that a comparison of one batch's shards will not find."""
    train, layers = plain.fold.config.train, dict(engine.module.named_modules())
    pooled = set(engine.flat_model.batch_norms.layers)
    updated = {
        name: layer
        for name in differing_buffers(plain.initial_buffers, step.buffers)
        if (layer := layers[name.rpartition(".")[0]]) not in pooled
    }
    if train.batches_per_round == 1:
        is_cut = (train.shard_size or 0) < train.batch_size
        updated = {name: one for name, one in updated.items() if is_cut and isinstance(one, torch.jit.ScriptModule)}
    if updated:
        _warn_of_first_shard(list(updated), findings)


def check_training_shards(plain: PlainModel, engine: EngineModel, batch: SampleBatch, findings: Findings) -> None:
    with WithoutNoise(batch_statistics=False):
        whole, sharded = plain.step(batch.whole), engine.step(batch.shards)
        terms, gradients = differing_terms(whole.totals, sharded.totals), differing_gradients(whole, sharded)
        buffers = differing_buffers(whole.buffers, sharded.buffers)
        if not whole.is_finite:
            raise FloatingPointError("the loss or a gradient is not finite")
        if not (terms or gradients or buffers):
            return
        if _differ(whole, plain.step(batch.whole._replace(batch=1))):
            findings.could_not_check(_RANDOM)
            return
        parts = [plain.step(shard) for shard in batch.shards]
    if terms:
        values = f"{mean_of(sharded.totals, terms[0]):.5g} in shards, and {mean_of(whole.totals, terms[0]):.5g} unsplit"
        cause = _cause(plain, whole, parts, terms[0], _ONE_SHARD)
        findings.warn(f'Sharding changes "{terms[0]}": a batch gives {values}. {cause}')
    elif gradients:
        findings.warn(
            f"Sharding changes the gradient of {listing(gradients)}. {_cause(plain, whole, parts, None, _ONE_SHARD)}"
        )
    if buffers:
        _warn_of_first_shard(buffers, findings)


def check_joinable(plain: PlainModel, shard: Shard, findings: Findings) -> None:
    """Refuse a matrix of a shard's rows against each other, which equal shards would join without a word."""
    if len(shard.rows) < 3:
        return
    with suppress(Exception):  # the next step will meet it again
        sizes = len(shard.rows), len(shard.rows) - 1
        outputs = (plain.outputs(shard._replace(rows=shard.rows[:size])) for size in sizes)
        for (_, more), (_, fewer) in zip(*map(leaves, outputs), strict=True):
            if isinstance(more, Tensor) and (more.shape[:2], fewer.shape[:2]) == tuple((size, size) for size in sizes):
                findings.refuse(
                    "The model compares its shard's rows with each other, so loss.whole_batch cannot show the loss the "
                    "whole batch. Have the model give the embeddings, and any scale, and compare them in the loss.",
                    "model",
                )


def _warn_of_first_shard(buffers: Sequence[str], findings: Findings) -> None:
    findings.warn(
        f"The forward pass updates {listing(buffers)}, but a buffer keeps only the update of a round's first shard, "
        "and misses the other rows. Set train.shard_size to train.batch_size and train.batches_per_round to 1, or "
        "update it in a function named in optimizer.constraint."
    )


def check_evaluation_shards(plain: PlainModel, batch: SampleBatch, findings: Findings) -> None:
    with WithoutNoise(batch_statistics=True):
        whole, parts = plain.step(batch.whole), [plain.step(shard) for shard in batch.shards]
        totals: Totals = {}
        for part in parts:
            add_totals(totals, part.totals)
        terms = [] if plain.fold.config.joins_shards else differing_terms(whole.totals, totals)
        if not whole.is_finite or not (terms or _mixes_rows(whole, parts)):
            return
        if _differ(whole, plain.step(batch.whole._replace(batch=1))):
            findings.could_not_check(_RANDOM)
            return
    changed = f'"{terms[0]}"' if terms else "outputs"
    cause = _cause(plain, whole, parts, terms[0] if terms else None, _ONE_EVALUATION_SHARD)
    findings.warn(f"evaluation.shard_size changes the held-out {changed}. {cause}")


def _differ(a: Step, b: Step) -> bool:
    return bool(differing_terms(a.totals, b.totals) or differing_gradients(a, b)) or _mixes_rows(a, [b])


def _mixes_rows(whole: Step, parts: Sequence[Step]) -> bool:
    outputs = [part.output for part in parts]
    if not all(isinstance(one, Tensor) and one.ndim for one in [whole.output, *outputs]):
        return False
    return len({one.shape[1:] for one in outputs}) == 1 and not are_close(whole.output, torch.cat(outputs))


def _cause(plain: PlainModel, whole: Step, parts: Sequence[Step], term: str | None, fix: str) -> str:
    config = plain.fold.config
    if _mixes_rows(whole, parts) or config.joins_shards:
        return f"{_MIXED} {fix}"
    if config.loss and config.loss.name != "model" and not config.sequences:
        fix = _WHOLE_BATCH
    causes = [_WEIGHTED_MEAN, f"{_COUPLED} {fix}"]
    totals = [part.totals for part in parts if term in part.totals]
    if term is None or not totals:
        return " ".join(causes)
    means, weights = [mean_of(own, term) for own in totals], [own[term][1] for own in totals]
    if not math.isclose(sum(weights), whole.totals[term][1], rel_tol=1e-3):
        return f"{_UNEVEN_WEIGHT} {fix}"
    mean = mean_of(whole.totals, term)
    if math.isclose(mean, sum(means), rel_tol=1e-3):
        return _SUMMED
    # A weighted mean of the whole lies between those of its parts; a coupled loss seldom does.
    return " ".join(causes if min(means) <= mean <= max(means) else causes[::-1])


_UNIFORM_OR_NORMAL = {"rand", "rand_like", "uniform_", "randn", "randn_like", "normal_", "exponential_"}
_DRAW = 0.625  # above the usual rates of dropout, and not 0, which would cut a noise scale off from its gradient


class WithoutNoise(TorchFunctionMode):
    """Within it, dropout drops nothing and torch's usual draws are constants.

    Unless `batch_statistics` are kept, BatchNorm normalises nothing.
    """

    def __init__(self, *, batch_statistics: bool) -> None:
        self._batch_statistics = batch_statistics

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if "dropout" in name or name == "rrelu":
            return args[0] if args else kwargs["input"]
        if name == "batch_norm" and not self._batch_statistics and "training" in kwargs:
            mean, variance = args[0].new_zeros(args[0].shape[1]), args[0].new_ones(args[0].shape[1])
            return function(args[0], mean, variance, **kwargs | {"training": False})
        if name == "scaled_dot_product_attention":
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            elif "dropout_p" in kwargs:
                kwargs = kwargs | {"dropout_p": 0.0}
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            if name in _UNIFORM_OR_NORMAL:
                result.detach().fill_(_DRAW)
            elif name in ("bernoulli", "bernoulli_"):
                result.detach().fill_(1)
        return result


def silence_layers(model: nn.Module) -> None:
    """Do to fused and scripted layers what `WithoutNoise` cannot, as it does not see inside them."""
    for layer, attribute in dropout_rates(model):
        setattr(layer, attribute, 0.0)
    for layer in model.modules():
        scripted = layer.original_name if isinstance(layer, torch.jit.ScriptModule) else ""
        if isinstance(layer, private_api.batch_norm_class()) or "BatchNorm" in scripted or "Dropout" in scripted:
            keep_in_eval_mode(layer)

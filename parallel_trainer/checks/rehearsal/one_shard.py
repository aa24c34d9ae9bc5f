"""Compares the engine with plain PyTorch on a single shard, where they must agree, and do so every time."""

from collections.abc import Sequence

from parallel_trainer.checks.findings import Findings
from parallel_trainer.checks.rehearsal import model_state
from parallel_trainer.checks.rehearsal.batch import other_rows
from parallel_trainer.checks.rehearsal.passes import (
    EngineModel,
    PlainModel,
    Step,
    are_equal,
    differing_buffers,
    differing_gradients,
    differing_terms,
)
from parallel_trainer.support.text import listing
from parallel_trainer.training.types.shards import Shard

_LATE_COUNTS = 63 * 10**8 - 1, 63 * 10**8  # a multiple of most periods, for a count that is raised first or last
_PURE = "Keep it in a buffer of the model, or derive it from the epoch in the model's set_epoch."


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
    elif plain.fold.config.train.batches_per_round > 1:
        _check_rounds(plain, engine, expected, shard, findings)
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
    repeats = are_equal(first, second)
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
            if not are_equal(expected, engine.step([shard])):
                return True
    finally:
        for owner, name, value in found:
            setattr(owner, name, value)
    return False


def _check_rounds(plain: PlainModel, engine: EngineModel, step: Step, shard: Shard, findings: Findings) -> None:
    """Beside BatchNorm's, a buffer keeps the update of a round's first batch."""
    followed = set(engine.flat_model.batch_norms.names)
    moved = differing_buffers(plain.initial_buffers, step.buffers)
    if not (moved := [name for name in moved if name.rpartition(".")[0] not in followed]):
        return
    other = plain.step(other_rows(plain.fold, shard)).buffers
    if by_rows := [name for name in differing_buffers(step.buffers, other) if name in moved]:
        findings.fault(
            f"The update of the buffer {listing(by_rows)} depends on the rows, and would miss all but a round's first "
            "batch. Set train.batches_per_round to 1.",
            "train.batches_per_round",
        )
    else:
        findings.notes.append(f"The buffer {listing(moved)} is updated once in each round, and not for each batch.")

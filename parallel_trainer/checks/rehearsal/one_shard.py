"""On a single shard the engine must give what plain PyTorch gives, and give it every time."""

import torch

from parallel_trainer.checks.findings import Findings
from parallel_trainer.checks.rehearsal import model_state
from parallel_trainer.checks.rehearsal.passes import (
    EngineModel,
    PlainModel,
    Step,
    differing_buffers,
    differing_gradients,
    differing_terms,
)
from parallel_trainer.checks.rehearsal.sharding import warn_of_first_shard
from parallel_trainer.config.built_in import LOGGED
from parallel_trainer.objectives.terms import Totals
from parallel_trainer.support.text import listing
from parallel_trainer.training.types.shards import Shard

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
        findings.warn(
            f"The trainer and plain PyTorch differ in {listing(differences)}, on the same rows and from the same "
            "seed. Look for a generator without a seed, a hook on a gradient, or state that two models share."
        )
    else:
        _check_skipped_updates(plain, engine, expected, findings)
    return not differences


def _repeatable_step(engine: EngineModel, shard: Shard, findings: Findings) -> Step | None:
    trial = engine.fold.trial
    steps, buffers, attributes = [], [], []
    for _ in range(2):
        steps.append(engine.step([shard]))
        buffers.append(model_state.loss_buffers(trial, engine.module))
        attributes.append(model_state.attributes(trial, engine.module))
    first, second = steps
    repeats = _trained(first.totals) == _trained(second.totals) and all(
        torch.equal(gradient, second.gradients.get(name, gradient)) for name, gradient in first.gradients.items()
    )
    own_buffers, state = model_state.changed(*buffers), model_state.changed(*attributes)
    if own_buffers and not repeats:
        message = f"The loss updates its buffer {listing(own_buffers)}, of which each worker would have its own."
        findings.refuse(f"{message} Move the loss into the model, and set loss to model.", "loss")
    elif state := [*(f"loss.{name}" for name in own_buffers), *state]:
        effect = "If the result depends on it, it" if repeats else "The result"
        findings.warn(
            f"Each forward pass changes {listing(state)}, which is neither shared between workers nor saved. "
            f"{effect} will change with the number of workers, and after a resume. {_PURE}"
        )
    elif not repeats:
        findings.warn(
            "The same rows and the same seed gave two results, so this run cannot be repeated. Look for a generator "
            "without a seed, or for state that outlives a call. verify finds the part that has it."
        )
    return first if repeats else None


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
        warn_of_first_shard(list(updated), findings)

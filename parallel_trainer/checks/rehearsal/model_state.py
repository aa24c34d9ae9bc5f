"""Checks what a model and its loss hold: their types, and state that a shard changes behind the engine's back.

With phases or a LightningModule's steps, it also finds what they leave untrained, uncalled or unlogged.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.checks.findings import Findings
from parallel_trainer.checks.rehearsal.passes import PlainModel, Step
from parallel_trainer.parts.object_digest import object_digest
from parallel_trainer.runtime.weights import is_dense
from parallel_trainer.support import private_api
from parallel_trainer.support.text import listing
from parallel_trainer.support.user_code import is_installed
from parallel_trainer.training.fold.freezing import frozen_note
from parallel_trainer.training.fold.trial import Trial, loss_modules, losses_of
from parallel_trainer.training.loop.lightning import monitors_validation
from parallel_trainer.training.model.edits import keeps_statistics
from parallel_trainer.training.model.layer_rules import by_parameter, phase_parameters
from parallel_trainer.training.model.lightning_trainer import trainer_of, uncalled_hooks
from parallel_trainer.training.passes.lightning import is_validation_loss

_HARMLESS_ROUNDING = 1e-4
_SHAPES_TRAINING = re.compile(
    r"on_(before|after)_\w+|on_(fit|train|train_epoch|train_batch)_start|on_train_batch_end|optimizer_\w+|backward"
    r"|configure_(gradient_clipping|model)|lr_scheduler_step|training_step_end"
)
_WIDE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def check_as_built(trial: Trial, model: nn.Module, findings: Findings) -> None:
    if note := frozen_note(trial, model):
        findings.notes.append(note)
    if callable(getattr(model, "training_step", None)) and not trial.config.has_own_steps:
        problem = f"{type(model).__name__} has a training_step"
        if {"model.lightning", "loss.name"} & trial.declared:
            findings.notes.append(f"{problem}, but only its forward runs, with the config's loss (model.lightning).")
        else:
            fix = "To train it by its own steps, set model.lightning to true; for its forward alone, to false."
            findings.refuse(f"{problem}, which may be meant to train it. {fix}", "model")
    if kept := [name for name, layer in model.named_modules() if keeps_statistics(layer)]:
        findings.notes.append(
            f"While {listing(kept)} is frozen, so are its running statistics (model.frozen_statistics)."
        )
    parameters = dict(model.named_parameters())
    wide = {name: one for name, one in (parameters | dict(model.named_buffers())).items() if one.dtype in _WIDE}
    if trial.dtype == torch.float64 or not wide:
        return
    lossy = [name for name, one in wide.items() if _loses_much(one)]
    if "train.precision" not in trial.declared and parameters.keys() <= wide.keys():
        findings.correct("train.precision", "float64", "The model is in double precision, and is trained so")
    elif lossy and "train.precision" not in trial.declared:
        message = f"The model holds {listing(lossy)} in double precision, and float32 would lose much of the values."
        findings.refuse(f"{message} Set train.precision to float64 or, to round them, to float32.", "train.precision")
    else:
        findings.notes.append(f"The model's {listing(wide)} will be rounded from float64 to float32.")


def _loses_much(values: Tensor) -> bool:
    if not is_dense(values):
        return False
    rounded = values.to(_WIDE[values.dtype]).to(values.dtype)
    return bool((((rounded - values).abs() > _HARMLESS_ROUNDING) | ((rounded == 0) & (values != 0))).any())


def check_buffers(plain: PlainModel, step: Step, findings: Findings) -> None:
    """`step` is one training step of `plain`."""
    layers, frozen = dict(plain.module.named_modules()), []
    trained_later = by_parameter(plain.fold.config, plain.module, "train_from_epoch")
    for name, initial in plain.initial_buffers.items():
        owner, _, attribute = name.rpartition(".")
        now = step.buffers.get(name, initial)
        if now.shape != initial.shape:
            if private_api.is_persistent(layers[owner], attribute):
                findings.refuse(
                    f"The buffer {name} changed its shape in the forward pass. Give it its final shape in __init__ "
                    "or, if it is only a cache, register it with persistent=False.",
                    "model",
                )
        elif attribute == "running_mean" and not torch.equal(now, initial):
            parameters = list(layers[owner].parameters()) or list(layers[owner.rpartition(".")[0]].parameters())
            if parameters and not any(
                parameter.requires_grad or parameter in trained_later for parameter in parameters
            ):
                frozen.append(owner)
    if frozen and not plain.fold.config.phases:  # whose losses often freeze each other's layers for a while
        findings.notes.append(
            f"The weights of {listing(frozen)} are frozen, and the running statistics move, as in plain PyTorch. "
            "To keep them, set model.frozen_statistics to true."
        )


def loss_buffers(trial: Trial, model: nn.Module) -> dict[str, str]:
    return {name: object_digest(one) for loss in loss_modules(trial, model) for name, one in loss.named_buffers()}


def weights_digest(model: nn.Module) -> str:
    """Of the weights and buffers, and of the arrays that layers keep beside them."""
    arrays = [
        own for layer in model.modules() for own in vars(layer).values() if isinstance(own, np.ndarray) or is_dense(own)
    ]
    return object_digest([own for own in (*model.parameters(), *model.buffers()) if is_dense(own)] + arrays)


def counters(trial: Trial, model: nn.Module, names: Sequence[str]) -> Iterator[tuple[Any, str]]:
    """Yield the owner and the attribute of each plain number among these names of `attributes`."""
    owners = _owners(trial, model)
    for prefix, _, attribute in (name.rpartition(".") for name in names):
        if type(getattr(owners.get(prefix), attribute, None)) in (int, float):
            yield owners[prefix], attribute


def attributes(trial: Trial, model: nn.Module) -> dict[str, str]:
    """Return digests of the numbers and tensors that the user's classes keep outside parameters and buffers."""
    owners = _owners(trial, model)
    return {f"{prefix}.{name}": digest for prefix, owner in owners.items() for name, digest in _own_state(owner)}


def _owners(trial: Trial, model: nn.Module) -> dict[str, Any]:
    owners: dict[str, Any] = dict(model.named_modules(prefix="model"))
    for at, loss in enumerate(losses_of(trial, model)):
        key = f"phases.{at}.loss" if trial.config.phases else "loss"
        owners |= loss.named_modules(prefix=key) if isinstance(loss, nn.Module) else {key: loss}
    return owners


def _own_state(owner: Any) -> Iterator[tuple[str, str]]:
    if getattr(type(owner), "get_extra_state", nn.Module.get_extra_state) is not nn.Module.get_extra_state:
        yield "get_extra_state()", object_digest(owner.get_extra_state())
    if not is_installed(type(owner)):
        for name, value in getattr(owner, "__dict__", {}).items():
            if type(value) in (int, float) or (is_dense(value) and value.numel() < 2**16):
                yield name, object_digest(value.detach() if isinstance(value, Tensor) else value)


def changed(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [name for name, digest in after.items() if before.get(name) != digest]


def check_own_steps(plain: PlainModel, trained: Sequence[Step], evaluated: Step, findings: Findings) -> None:
    """`trained` has a step of each phase."""
    if plain.fold.config.phases:
        _check_phases(plain, trained, findings)
    elif plain.fold.config.model.lightning:
        _check_lightning(plain, evaluated, findings)


def _check_phases(plain: PlainModel, trained: Sequence[Step], findings: Findings) -> None:
    config, by_phase = plain.fold.config, phase_parameters(plain.fold.config, plain.module)
    for phase, own, step in zip(config.phases, by_phase, trained, strict=True):
        if not step.gradients and any(parameter.requires_grad for parameter in own):
            findings.fault(
                f"The loss of the phase {phase.name} gives {listing(phase.layers)} no gradient. Check its layers, and "
                "that the loss does not detach their outputs.",
                "phases",
            )
    picked = {parameter for own in by_phase for parameter in own}
    if left := [name for name, one in plain.module.named_parameters() if one.requires_grad and one not in picked]:
        findings.fault(f"No phase trains {listing(left)}. Add them to a phase's layers, or to model.frozen.", "phases")


def _check_lightning(plain: PlainModel, evaluated: Step, findings: Findings) -> None:
    name = type(plain.module).__name__
    if hooks := uncalled_hooks(plain.module):
        message = (
            f"These hooks of {name} are not called: {listing(hooks, limit=40)}. Only training_step, validation_step "
            "and configure_optimizers are. Give data in the config, and per-epoch code as set_epoch or a callback."
        )
        if shaping := [hook for hook in hooks if _SHAPES_TRAINING.fullmatch(hook)]:
            findings.fault(f"{message} Without {listing(shaping)}, it would train another model.", "model")
        else:
            findings.warn(message)
    if in_eval_mode := trainer_of(plain.module).in_eval_mode:
        findings.notes.append(f"As in Lightning, what {name} put in evaluation mode stays so: {listing(in_eval_mode)}.")
    if monitors_validation(plain.module):
        findings.needs_inner_rows()
    if left_out := trainer_of(plain.module).left_out:
        findings.warn(f"{listing(sorted(left_out))} will not be logged, since self.log can only take means here.")
    if "loss" not in evaluated.totals and not is_validation_loss(trainer_of(plain.module).names):
        findings.notes.append(f"There is no validation loss: {name} neither logs a val_loss nor returns one.")

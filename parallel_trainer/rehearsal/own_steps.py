"""Checks phases and a LightningModule's steps for what they leave untrained, uncalled or unlogged."""

from collections.abc import Sequence

from parallel_trainer.rehearsal.findings import Findings
from parallel_trainer.rehearsal.passes import PlainModel, Step
from parallel_trainer.text import listing
from parallel_trainer.training.lightning.logged import is_validation_loss
from parallel_trainer.training.lightning.trainer import trainer_of, uncalled_hooks
from parallel_trainer.training.model.layer_rules import phase_parameters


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
            findings.warn(
                f"The loss of the phase {phase.name} gives {listing(phase.layers)} no gradient. Check its layers, and "
                "that the loss does not detach their outputs."
            )
    picked = {parameter for own in by_phase for parameter in own}
    if left := [name for name, one in plain.module.named_parameters() if one.requires_grad and one not in picked]:
        findings.warn(f"No phase trains {listing(left)}. Add them to a phase's layers, or to model.frozen.")


def _check_lightning(plain: PlainModel, evaluated: Step, findings: Findings) -> None:
    name = type(plain.module).__name__
    if hooks := uncalled_hooks(plain.module):
        findings.warn(
            f"These hooks of {name} are not called: {listing(hooks, limit=40)}. Only training_step, validation_step "
            "and configure_optimizers are. Give data in the config, and per-epoch code as set_epoch or a callback."
        )
    if left_out := trainer_of(plain.module).left_out:
        findings.warn(f"{listing(sorted(left_out))} will not be logged, since self.log can only take means here.")
    if "loss" not in evaluated.totals and not is_validation_loss(trainer_of(plain.module).names):
        findings.notes.append(f"There is no validation loss: {name} neither logs a val_loss nor returns one.")

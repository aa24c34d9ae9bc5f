"""Runs the checks of trials, and chooses the process for that.

The user's code runs in a fork that is then thrown away. What the checks infer becomes part of the experiment, so a fork
that crashes or takes too long is an error, and never a finding.
"""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from parallel_trainer.checks import preprocess
from parallel_trainer.checks.assumptions import check_precision
from parallel_trainer.checks.augmentation import check_augmentation
from parallel_trainer.checks.channels_last import suits_channels_last
from parallel_trainer.checks.exact_steps import check_steps_are_exact
from parallel_trainer.checks.findings import Findings
from parallel_trainer.checks.rehearsal.batch import rehearsal_fold
from parallel_trainer.checks.rehearsal.passes import PlainModel
from parallel_trainer.checks.rehearsal.rehearse import needs_rehearsal, rehearse
from parallel_trainer.checks.rehearsal.work import default_cut
from parallel_trainer.config.keys import interpolation_warnings
from parallel_trainer.optim.schedules import follows_scores
from parallel_trainer.optim.torch_adapter import closure_use
from parallel_trainer.processes.forked_call import ProcessLost, call_in_fork
from parallel_trainer.support import opened_files, user_code
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.opened_files import Content
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.model.batch_norm import batch_norm_layers
from parallel_trainer.training.types import hooks


def check_trial(fold: Fold, gpu: str | None = None) -> Findings:
    """Check the trial of a bare fold in this process. What the user's code does to its globals stays."""
    findings = Findings.of(fold.trial)
    if fold.config.data.preprocess:
        fold = replace(fold, trial=fold.trial.with_inputs(preprocess.tried(fold, findings)))
    if not findings.ends_the_rehearsal:
        check_augmentation(fold, findings)
    if fold.config.fit or findings.ends_the_rehearsal:
        return findings
    fold = replace(fold, trial=replace(fold.trial, augmentation=None))
    with torch.compiler.set_stance("default") if "torch._dynamo" in sys.modules else nullcontext():
        built_in = fold.build_model() if fold.config.model.is_built_in else None  # which checks its arguments
        channels_last = suits_channels_last(fold)
        if needs_rehearsal(fold.trial):
            config = fold.config.with_values({"train.channels_last": channels_last})
            findings = rehearse(replace(fold, trial=replace(fold.trial, config=config)), gpu)
        elif "train.shard_size" not in findings.declared:
            own = rehearsal_fold(fold)
            cut = default_cut(PlainModel(own, own.build_model(), None))
            findings.settle("train.shard_size", cut.rows, cut.line)
    findings.channels_last = channels_last
    findings.has_batch_norm |= built_in is not None and bool(batch_norm_layers(built_in))
    _check_optimizers(fold.trial, findings)
    check_steps_are_exact(fold)
    check_precision(fold.trial, findings)
    for key, message in interpolation_warnings(fold.config.model_dump(exclude_defaults=True)):
        findings.fault(message, key)
    if fold.trial.scheduler and follows_scores(fold.config, fold.batches_per_epoch, fold.trial.scheduler):
        findings.needs_inner_rows()
    return findings


def check_in_fork(folds: Sequence[Fold], gpu: str | None, *, debug: bool) -> list[Findings]:
    """The user's files that the checks import or read count. With `debug`, a lost fork's work is done here."""
    if not any(_runs_users_code(fold.trial) for fold in folds):
        return [check_trial(fold) for fold in folds]

    def in_child() -> tuple[list[Findings], dict[Path, tuple[str, bytes]], dict[Path, Content | None]]:
        hooks.active = None
        found = [check_trial(fold, gpu) for fold in folds]
        return (
            found,
            {path: (name, user_code.content(path)) for path, name in user_code.imported.items()},
            opened_files.known,
        )

    task = f"tries the code of trial {folds[0].trial.number} on the first rows of fold {folds[0].id}"
    try:
        findings, imports, opened = call_in_fork(in_child, task, folds[0].config.workers.timeout_seconds * len(folds))
    except ProcessLost:
        if len(folds) > 1:  # to name the one at fault
            return [found for fold in folds for found in check_in_fork([fold], gpu, debug=debug)]
        if not debug:
            raise
        return [check_trial(fold, gpu) for fold in folds]
    for path, (name, content) in imports.items():
        user_code.imported.setdefault(path, name)
        user_code.contents.setdefault(path, content)
    for path, held in opened.items():
        opened_files.note_content(path, held)
    return findings


def _runs_users_code(trial: Trial) -> bool:
    if trial.config.data.preprocess or trial.augmentation or trial.config.fit:
        return bool(trial.config.data.preprocess or trial.augmentation)
    return needs_rehearsal(trial) or trial.runs_code_on_weights or not isinstance(trial.scheduler, type | None)


def _check_optimizers(trial: Trial, findings: Findings) -> None:
    config = trial.config
    sections = [phase.optimizer for phase in config.phases] or [config.optimizer]
    for section, code in zip(sections, trial.optimizers, strict=True):
        use = section.part and closure_use(code.torch_class, section.part)
        if use == "after the gradient":
            findings.notes.append(
                f"{section.name} is given a closure, which computes the whole batch again with the same dropout."
            )
        elif use and not section.name.startswith("torch.optim"):
            findings.notes.append(
                f"{section.name} requires a closure, so it is run as a line search: the weights are one parameter, and "
                "weight_decay is added to the loss. To have it step each parameter, give `closure` a default."
            )
    for at, rule in enumerate(config.layers):
        part = rule.optimizer and rule.optimizer.part
        if part and closure_use(trial.layer_optimizers[at], part):
            message = f"{part.name} computes each batch again, which concerns all layers. Make it the main optimizer."
            raise InputError(message, f"layers.{at}.optimizer")

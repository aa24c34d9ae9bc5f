"""A permutation test (Ojala and Garriga, 2010): the whole experiment again, with its targets shuffled each time.

To shuffle the targets of saved predictions would be quicker, but its p-values are too small: every fold's model has
learnt from the other folds' rows, so their predictions are not independent.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from parallel_trainer.analysis.subject import Subject
from parallel_trainer.config.loading import check_config, read_config
from parallel_trainer.config.trials import Sweep
from parallel_trainer.experiment.identity import ROWS, Identity
from parallel_trainer.interface.assessment import PermutationTest
from parallel_trainer.interface.events import Notice
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.storage.results.folds import common_epochs
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing
from parallel_trainer.sweeps.run import run_experiment

_KEY = "data.permute_targets"


def permutation_test(subject: Subject, count: int) -> PermutationTest:
    _check(subject)
    metric, value = subject.metric, subject.value(subject.passes, subject.metric)
    sign = -1 if subject.higher_is_better(metric) is False else 1
    scores = []
    for seed in range(count):
        if not seed % -(-count // 10):
            subject.emit(Notice(f"Training with shuffled targets: {seed + 1} of {count:,}."))
        with tempfile.TemporaryDirectory("-permutation") as scratch:
            scores.append(_score(subject, seed, Path(scratch, "run")))
    # A score that is undefined counts against the model.
    as_good = sum(not sign * own < sign * value - 1e-12 * abs(value) for own in scores)
    return PermutationTest(metric, value, (1 + as_good) / (1 + count), [own if own == own else None for own in scores])


def _check(subject: Subject) -> None:
    config, sweep = subject.config, Sweep.model_validate(subject.run.record["sweep"])
    if not subject.recorded.is_trusted:
        raise InputError(
            "--permutations trains with this folder's config, which was copied. If you trust it, add --run-code."
        )
    if config.data.dataset or config.sequences or config.split.is_in_time:
        raise InputError(
            "--permutations needs a table or arrays whose rows, or groups, are independent: not rows in time."
        )
    if subject.higher_is_better(subject.metric) is None:
        raise InputError(f"It is not known which way {subject.metric} improves. Pick another with --metric.")
    if sweep.tpe and isinstance(subject.request.trial, int):
        raise InputError("TPE proposes other trials for other targets. Leave --trial out, to test the whole search.")
    if len({fold.fold for fold in subject.folds}) < subject.splits.count:
        raise InputError("--permutations needs every fold to be finished. Run sweep first.")
    subject.source()  # which must be as it was


def _score(subject: Subject, seed: int, out: Path) -> float:
    run, request = subject.run, subject.request
    file = replace(
        read_config(run.path / "config.yaml"), name=run.record["name"], folder=subject.recorded.loader.folder
    )
    config = check_config(file, _overrides(subject) | {_KEY: seed})
    for trial in subject.trials if isinstance(request.trial, int) else [None]:
        again = TrainRequest(config, None, trial, None, out, sweep=True, objects=request.objects)
        result = run_experiment(again, lambda message: None)
        if error := next((fold.error for fold in result.folds if fold.error), None):
            raise InputError(
                f"With shuffled targets, a fold failed. To see it, sweep with --set {_KEY}={seed}.\n{error}"
            )
    if not seed and (
        changes := Identity.of_folder(RunFolder(out)).changes_since(Identity.of_folder(run), {ROWS, _KEY})
    ):
        raise InputError(
            f"--permutations would train another experiment than {run.path}: {listing(changes)}. Sweep again."
        )
    shuffled = Subject(replace(request, run=out, runs_foreign_code=True), subject.metric, lambda message: None)
    return shuffled.value(shuffled.passes, subject.metric)


def _overrides(subject: Subject) -> dict[str, Any]:
    """Those that made the run, and where its data lies now. Nothing is told to callbacks, or logged."""
    run, config = subject.run, subject.config
    overrides: dict[str, Any] = run.record["overrides"] | {"callbacks": [], "logging": {}}
    overrides |= {"data.path": config.data.path} if "data.path" in subject.request.overrides else {}
    epochs = common_epochs(run, run.trial_numbers)
    return overrides | ({"train.epochs": epochs} if epochs and not config.fit else {})

"""Trials that TPE adds to a run, and the trial that `--trial` means. Both are known only to a run folder."""

from collections.abc import Callable, Iterable
from typing import Any

from parallel_trainer.experiment.experiment import Experiment, add_trials
from parallel_trainer.experiment.matching import adopt_inferred
from parallel_trainer.experiment.opening import find_run, trial_record, write_trial
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.storage.results.decisions import searched_trials
from parallel_trainer.storage.results.summary import chosen_trial
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.storage.run.record import differences
from parallel_trainer.support.errors import InputError

Points = list[dict[str, Any]]


def recorded_points(folder: RunFolder) -> Points:
    return [folder.settings(number) for number in folder.trial_numbers]


def requested_trial(request: TrainRequest, experiment: Experiment) -> tuple[int, Points]:
    """Return the number of the one trial that is asked for, and the settings of all trials up to it."""
    if isinstance(request.trial, int) and request.trial in experiment.trials:
        return request.trial, experiment.checked.points
    if experiment.checked.sweep.count == 1 and request.trial == "best":
        return 1, experiment.checked.points
    if (folder := find_run(experiment, request.out)) is None:
        where = "its default folder" if request.out is None else f"{request.out} or its default folder"
        raise InputError(
            f"--trial {request.trial} is known only after a sweep, and this experiment has none in {where}. "
            "Run sweep first, with the same config and the same --set."
        )
    if request.trial == "best" and (count := searched_trials(folder)) not in (0, experiment.checked.sweep.count):
        raise InputError(
            f"{folder.path} holds a search of {count} trials, and this config has {experiment.checked.sweep.count}. "
            "Give the search.trials of the longest sweep, or give --trial a number.",
            "search.trials",
        )
    number = chosen_trial(folder, request.trial)
    return number, recorded_points(folder)[:number]


def extend_run(
    folder: RunFolder,
    experiment: Experiment,
    points: Points,
    numbers: Iterable[int],
    warn: Callable[[str], None],
    after: str | None = None,
) -> list[int]:
    """Prepare trials, record any of `points` that the folder lacks, and return the trials that were prepared."""
    new = add_trials(experiment, points, [*numbers, *range(len(folder.trial_numbers) + 1, len(points) + 1)], warn)
    if len(points) > len(folder.trial_numbers):
        with folder.locked():  # another command may have recorded them meanwhile
            added = [write_trial(folder, experiment, n) for n in range(len(folder.trial_numbers) + 1, len(points) + 1)]
            for entry in added if after else ():
                entry["after"] = after or ""
            folder.write_record({**folder.record, "trials": folder.record["trials"] + added})
    for number in new:
        adopt_inferred(experiment, folder, number)
        recorded, ours = folder.record["trials"][number - 1], trial_record(experiment, number)
        if changes := differences({key: recorded.get(key) for key in ours}, ours):
            raise InputError(
                f"Trial {number} is not the one that {folder.path} has recorded ({'; '.join(changes)}). "
                "Restore what it reads, or search again with --fresh."
            )
    return new

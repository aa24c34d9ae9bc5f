"""The trials that `--trial` means. One that TPE proposed, the best and an ensemble's are known only to a run folder."""

from parallel_trainer.config.trials import Points
from parallel_trainer.experiment.experiment import Experiment
from parallel_trainer.experiment.opening import find_run
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.storage.results.decisions import searched_trials
from parallel_trainer.storage.results.ensemble import Chosen
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError


def recorded_points(folder: RunFolder) -> Points:
    return [folder.settings(number) for number in folder.trial_numbers]


def requested_trials(request: TrainRequest, experiment: Experiment) -> tuple[list[int], Points]:
    """Return the numbers of the trials that are asked for, and the settings of all trials up to them.

    The best trial's seeds are all meant only for a final model, which is their mean.
    """
    if isinstance(request.trial, int) and request.trial in experiment.trials:
        return [request.trial], experiment.checked.points
    if experiment.checked.sweep.count == 1 and isinstance(request.trial, str):
        return [1], experiment.checked.points
    if (folder := find_run(experiment, request.out)) is None:
        where = "its default folder" if request.out is None else f"{request.out} or its default folder"
        raise InputError(
            f"--trial {request.trial} is known only after a sweep, and this experiment has none in {where}. "
            "Run sweep first, with the same config and the same --set."
        )
    if isinstance(request.trial, str) and (count := searched_trials(folder)) not in (0, experiment.checked.sweep.count):
        raise InputError(
            f"{folder.path} holds a search of {count} trials, and this config has {experiment.checked.sweep.count}. "
            "Give the search.trials of the longest sweep, or give --trial a number.",
            "search.trials",
        )
    trials = list(Chosen(folder, request.trial).members)
    trials = trials[:1] if request.trial == "best" and "all" not in (request.folds or ()) else trials
    return trials, recorded_points(folder)[: max(trials)]

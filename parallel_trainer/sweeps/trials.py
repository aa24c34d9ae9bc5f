"""The trial that `--trial` means. One that TPE proposed, and the best, are known only to a run folder."""

from parallel_trainer.config.trials import Points
from parallel_trainer.experiment.experiment import Experiment
from parallel_trainer.experiment.opening import find_run
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.storage.results.decisions import searched_trials
from parallel_trainer.storage.results.summary import chosen_trial
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError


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

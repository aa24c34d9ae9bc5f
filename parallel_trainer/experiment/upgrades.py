"""Continues the folders of earlier releases that a correction has touched. docs/upgrading.md lists the corrections."""

from dataclasses import replace

from parallel_trainer.experiment.identity import experiment_hash, identity_of
from parallel_trainer.experiment.prepare import Experiment
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.runs.folder import RunFolder


def adopt(experiment: Experiment, folder: RunFolder, emit: Emit) -> bool:
    """If an earlier release made `folder` for this very experiment, take on its choices, and return True."""
    if not experiment.kept_channels_first:
        return False
    earlier = replace(experiment, trials=dict(experiment.trials))
    for number in experiment.kept_channels_first:
        earlier.set_channels_last(number, True)
    if experiment_hash(identity_of(earlier)) != folder.record["experiment"]:
        return False
    experiment.trials.update(earlier.trials)
    text = (
        f"{folder.path} was begun channels last, in which a oneDNN fault can corrupt this model's gradients. It goes "
        "on with the faulty convolutions channels first, so its result cannot be repeated. Train again with --fresh."
    )
    emit(Notice(text, warning=True))
    return True

"""In portable mode, finds before training whether the user's optimizers and constraints have exact forms."""

import torch

from parallel_trainer.checks.rehearsal.batch import rehearsal_fold
from parallel_trainer.engine.devices import flatten
from parallel_trainer.optim.method import LossAndGradient
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.loop.state import FoldState
from parallel_trainer.training.model.flat_model import private_memory


def check_steps_are_exact(fold: Fold) -> None:
    if not (fold.config.train.portable and fold.trial.runs_code_on_weights):
        return
    try:
        _take_a_step(rehearsal_fold(fold))
    except Exception as error:  # any other may come from the made-up gradient, and if not, training gives it
        if isinstance(error, InputError) and error.key == "train.portable":
            raise


def _take_a_step(fold: Fold) -> None:
    flat_model = flatten(fold, fold.build_model(), None, private_memory)
    state = FoldState(fold, flat_model)

    def made_up() -> LossAndGradient:
        return LossAndGradient(1.0, torch.rand_like(flat_model.weights), flat_model.layout.everything)

    for phase in state.phases:
        state.step(phase, made_up(), made_up)
        if phase.constraint is not None:
            flat_model.edit(phase.constraint)

"""Scores a fold's reported model, and writes the files that follow from that."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from parallel_trainer.engine.host import Host
from parallel_trainer.execution.plan import Plan
from parallel_trainer.interface.events import Notice
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.storage.array_files import write_arrays
from parallel_trainer.storage.fold_folder import FoldFolder
from parallel_trainer.storage.preprocessing import write_preprocessing
from parallel_trainer.training.evaluation.evaluate import Evaluation, score, test_rows
from parallel_trainer.training.evaluation.metrics import outputs_warning
from parallel_trainer.training.fingerprint import fingerprint
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.protocol import Engine, Subset


class Scores(NamedTuple):
    held_out: Evaluation | None
    test: Evaluation | None

    def added_to(self, result: FoldResult, weights: dict[str, Tensor]) -> FoldResult:
        return replace(
            result,
            fingerprint=fingerprint(weights, self.held_out and self.held_out.outputs),
            metrics=self.held_out.figures if self.held_out else None,
            test_metrics=self.test.figures if self.test else None,
        )

    def write(self, folder: FoldFolder, fold: Fold) -> None:
        write_preprocessing(folder.preprocessing, fold)
        if self.held_out:
            write_arrays(folder.predictions, _predictions(fold, Subset.HELD_OUT, self.held_out))
        if self.test:
            write_arrays(folder.test_predictions, _predictions(fold, Subset.TEST, self.test))


def score_model(
    plan: Plan, fold: Fold, engine: Engine, host: Host, epoch: int, held_out: Evaluation | None = None
) -> Scores:
    """Score the engine's weights, which are those of `epoch`. Give `held_out` if it is known already."""
    held_out = held_out or score(fold, engine, Subset.HELD_OUT, fold.rows.held_out, epoch)
    test = score(fold, engine, Subset.TEST, test_rows(fold, plan.experiment.splits.test), epoch)
    if (scored := held_out or test) and (warning := outputs_warning(fold.trial.scoring, scored.outputs)):
        host.emit(Notice(warning, warning=True))
    fold.trial.check_data()
    return Scores(held_out, test)


def _predictions(fold: Fold, subset: Subset, scored: Evaluation) -> dict[str, Any]:
    data = fold.trial.source_of(subset).description
    return {
        "rows": scored.rows,
        "ids": None if data.ids is None else data.ids[scored.rows],
        "groups": None if data.groups is None or subset == Subset.TEST else data.groups[scored.rows],
        "weights": fold.trial.row_weights(subset, scored.rows),
        "outputs": scored.outputs if fold.config.evaluation.outputs else None,
        "targets": scored.targets,
        "classes": data.targets.classes,
    }

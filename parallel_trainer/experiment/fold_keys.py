"""What decides a fold's bits, read from a run folder alone: folds with one key, rows and platform are the same fold.

Every setting is in the key unless it is named here or in `LEFT_OUT`, so a new one can only prevent reuse.
"""

import functools
import json
from typing import Any

from parallel_trainer.config.keys import flatten
from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import Part, is_object
from parallel_trainer.data.folds import FoldId
from parallel_trainer.data.source import values_digest
from parallel_trainer.experiment.code import RecordedCode
from parallel_trainer.experiment.identity import LEFT_OUT
from parallel_trainer.storage.run.code import CODE_DIGEST
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.storage.run.record import DIGEST, FRAMES, frames_digest, object_digest_of

# The split counts by the fold's rows. The metrics and the test set are scored again.
_LEFT_OUT: Any = LEFT_OUT | {"split": True, "metrics": True, "evaluation": {"rank_by"}, "train": {"epochs"}}


class FoldKeys:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.config = functools.cache(run.config)
        self.rows = functools.cache(self._rows)
        self._code, self._splits = RecordedCode(run), functools.cache(run.splits)

    def of_trial(self, number: int) -> dict[str, Any]:
        config, entry = self.config(number), self.run.record["trials"][number - 1]
        key = flatten(config.model_dump(exclude=_LEFT_OUT))
        key |= {
            "model.returns": config.model.returns or "logits",
            "model.class_axis": config.model.class_axis or 1,
            "data.input_types": list(config.data.input_types.values()),
            f"{DIGEST}the data's values": entry["data"],
            f"{DIGEST}the warm start's weights": entry["warm_start"],
            FRAMES: frames_digest(self.run.record, number),
        }
        if config.depends_on_length:
            key["train.epochs"] = config.train.epochs
        parts = {name: part for name, part in config.parts() if not name.startswith("metrics.")}
        key |= {f"{name}.name": self._name(number, name, part) for name, part in parts.items()}
        key |= {CODE_DIGEST + name: digest for name, digest in self._code.digests(parts.values()).items()}
        if title := title_of(config, config.evaluation.monitor):
            key[f"{DIGEST}the metric that evaluation.monitor names"] = self.metrics(number)[title]
        return key

    def metrics(self, number: int) -> dict[str, str]:
        """Return what decides each metric's figures, by its title."""
        found = {}
        for index, metric in enumerate(self.config(number).metrics or []):
            settings = metric.model_dump() | {"name": self._name(number, f"metrics.{index}", metric)}
            found[metric.title] = json.dumps([settings, self._code.digests([metric])], sort_keys=True)
        return found

    def _name(self, number: int, key: str, part: Part) -> str | None:
        return object_digest_of(self.run.record, number, key) if is_object(part.name) else self._code.name_of(part)

    def _rows(self, fold: FoldId) -> str | None:
        rows = self._splits().folds.get(fold)
        return None if rows is None else values_digest(rows.train, rows.held_out, rows.inner)


def title_of(config: Config, figure: str) -> str | None:
    """Return the metric that gives a figure; None for the loss."""
    return next((metric.title for metric in config.metrics or [] if f"{figure}/".startswith(f"{metric.title}/")), None)

"""What the checks of a trial hand back."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from parallel_trainer.config.data import DEFAULT_INNER
from parallel_trainer.training.fold.trial import Trial


class Correction(NamedTuple):
    value: Any
    note: str


@dataclass
class Findings:
    declared: frozenset[str] = frozenset()  # the keys that the user has set, which are never corrected
    is_strict: bool = True
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusal: tuple[str, str] | None = None  # the message and its config key
    corrections: dict[str, Correction] = field(default_factory=dict)  # with which the trial is loaded and checked anew
    settings: dict[str, Any] = field(default_factory=dict)  # that were found, and need no new checks
    returns: str | None = None  # `model.returns`, where the model's last operation settles it
    class_axis: int | None = None  # `model.class_axis`, where outputs have more than two axes
    channels_last: bool = False  # `train.channels_last`
    has_batch_norm: bool = False
    follows_scores: bool = False  # its scheduler does
    initial_weights: tuple[str, str] | None = None  # of the user's model and its first gradient: where, and a digest

    @classmethod
    def of(cls, trial: Trial) -> "Findings":
        """A bag's members have their inner rows already."""
        return cls(trial.declared | ({"split.inner"} if trial.config.split.bag else set()), trial.config.train.strict)

    def applied_to(self, trial: Trial) -> Trial:
        """Return the trial with what was found, wherever its config leaves that open."""
        config = trial.config
        if config.fit:
            return trial
        values: dict[str, object] = {
            "model.returns": config.model.returns,
            "model.class_axis": config.model.class_axis or self.class_axis,
            "train.channels_last": self.channels_last,
            **self.settings,
        }
        if config.model.returns is None and config.data.task != "regression":
            values["model.returns"] = "logits" if config.model.is_built_in else self.returns
        if self.has_batch_norm and values.get("train.shard_size", config.train.shard_size) != config.train.batch_size:
            values["train.batch_norm"] = config.train.batch_norm or "batch"
        return replace(trial, config=config.with_values(values))

    def correct(self, key: str, value: Any, reason: str) -> None:
        if key not in self.declared:
            self.corrections.setdefault(key, Correction(value, f"{reason} ({key})."))

    def settle(self, key: str, value: Any, reason: str) -> None:
        self.settings[key] = value
        self.notes.append(f"{reason} ({key}).")

    def needs_inner_rows(self) -> None:
        self.follows_scores = True
        self.correct("split.inner", DEFAULT_INNER, "The scheduler follows a score")

    @property
    def ends_the_rehearsal(self) -> bool:
        return bool(self.refusal or self.corrections.keys() - {"split.inner"})

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def refuse(self, message: str, key: str) -> None:
        """For what cannot be trained."""
        self.refusal = self.refusal or (message, key)

    def fault(self, message: str, key: str) -> None:
        """For what can be trained, to a result that is wrong or cannot be repeated."""
        if self.is_strict:
            self.refuse(f"{message} To train it as it is, set train.strict to false.", key)
        else:
            self.warn(message)

    def could_not_check(self, reason: str) -> None:
        self.warn(
            f"The rehearsal could not compare this trial with plain PyTorch: {reason}. Run verify"
            + (", and compare the scores with those of whole batches." if "train.shard_size" in self.declared else ".")
        )

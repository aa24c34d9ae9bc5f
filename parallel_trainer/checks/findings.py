"""What the checks of a trial hand back."""

from dataclasses import dataclass, field, replace

from parallel_trainer.training.fold.trial import Trial


@dataclass
class Findings:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusal: tuple[str, str] | None = None  # the message and its config key
    returns: str | None = None  # `model.returns`, where the model's last operation settles it
    class_axis: int | None = None  # `model.class_axis`, where outputs have more than two axes
    channels_last: bool = False  # `train.channels_last`

    def applied_to(self, trial: Trial) -> Trial:
        """Return the trial with what was found, wherever its config leaves that open."""
        config = trial.config
        values: dict[str, object] = {
            "model.returns": config.model.returns,
            "model.class_axis": config.model.class_axis or self.class_axis,
            "train.channels_last": self.channels_last,
        }
        if config.model.returns is None and config.data.task != "regression":
            values["model.returns"] = "logits" if config.model.is_built_in else self.returns
        return replace(trial, config=config.with_values(values))

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def refuse(self, message: str, key: str) -> None:
        self.refusal = self.refusal or (message, key)

    def could_not_check(self, reason: str) -> None:
        self.warn(
            f"The rehearsal could not compare this trial with plain PyTorch: {reason}. Run verify, and compare the "
            "scores with those that train.shard_size equal to train.batch_size gives."
        )

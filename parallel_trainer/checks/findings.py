"""What a rehearsal hands back."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusal: tuple[str, str] | None = None  # the message and its config key
    returns: str | None = None  # `model.returns`, where the model's last operation leaves no doubt
    class_axis: int | None = None  # `model.class_axis`, where outputs have more than two axes
    has_compiled_batch_norm: bool = False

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

"""What `verify`, `diff` and `replay` return. Their fields are those of the `--json` output."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from parallel_trainer.interface.results import as_json

Stage = Literal["data", "initial weights", "module", "loss", "gradient", "buffers", "update", "metrics", "failure"]


class _Check:
    @property
    def ok(self) -> bool:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {"ok": self.ok, **as_json(self)}


@dataclass(frozen=True)
class Scenario:
    name: str
    agrees: bool
    """With the first scenario, in every round and every figure."""
    fingerprint: str | None
    seconds: float
    error: str | None = None


@dataclass(frozen=True)
class Cause:
    """The first thing that differed. Places count from 1, but for `rows`; they are None where they do not apply."""

    scenario: str
    stage: Stage
    name: str | None
    """Of the module, parameter or config key."""
    finding: str
    cure: str
    epoch: int | None = None
    round: int | None = None
    """Over the whole run. In an evaluation, the last round before it."""
    batch: int | None = None
    shard: int | None = None
    rows: list[int] | None = None


@dataclass(frozen=True)
class Verification(_Check):
    trial: int
    fold: int | Literal["all"]
    steps: int
    complete: bool
    """The fold was trained to its end, so the fingerprints are those that `train` gives."""
    scenarios: list[Scenario]
    cause: Cause | None
    warnings: list[str]

    @property
    def ok(self) -> bool:
        return all(scenario.agrees for scenario in self.scenarios)


@dataclass(frozen=True)
class TensorChange:
    name: str
    values: int | None
    differing: int | None
    largest: float | None
    """The largest absolute difference."""
    relative: float | None
    """The norm of the difference, over the norm of A's tensor."""
    note: str | None = None
    """Why the two cannot be subtracted."""


@dataclass(frozen=True)
class FoldDifference:
    trial: int
    fold: str
    same: bool
    fingerprints: tuple[str | None, str | None]
    first_epoch: int | None
    """Where the histories part: 0 for the initial weights, and None if all epochs that both have agree."""
    tensors: list[TensorChange] = field(default_factory=list)


@dataclass(frozen=True)
class Difference(_Check):
    """Each list has a phrase for each thing that changed from run A to run B."""

    a: Path
    b: Path
    config: list[str]
    data: list[str]
    code: list[str]
    platform: list[str]
    folds: list[FoldDifference]
    """Those that both runs have begun."""

    @property
    def ok(self) -> bool:
        return not (self.config or self.data or self.code or self.platform) and all(fold.same for fold in self.folds)


@dataclass(frozen=True)
class ReplayedFold:
    trial: int
    fold: str
    epochs: int
    recorded: str | None
    fingerprint: str | None
    first_epoch: int | None
    """Where the replay parts from the record: 0 for the initial weights."""
    differences: list[str]


@dataclass(frozen=True)
class Replay(_Check):
    run: Path
    fingerprint: str | None
    """Of the replayed folds together, as `train` or `sweep` gives it."""
    folds: list[ReplayedFold]
    platform: list[str]
    """How this platform differs from the recorded one."""
    expected: str | None = None

    @property
    def ok(self) -> bool:
        as_expected = (self.fingerprint or "").startswith(self.expected or "")
        return as_expected and not any(fold.differences for fold in self.folds)

"""What a model's factory is told about the data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Task = Literal["classification", "multilabel", "regression"]
Channels = Literal["first", "last", "none"]


@dataclass(frozen=True)
class ModelInfo:
    """Given to a factory that has a parameter called `info`. Shapes are of one row."""

    input_shapes: tuple[tuple[int, ...], ...]
    """One shape for each input; of the first item, for a `Dataset`."""
    channels: Channels
    """Where the first input keeps its channels."""
    target_shape: tuple[int, ...]
    task: Task
    classes: tuple[Any, ...] | None
    """The user's labels, in the order of the outputs; None unless the task is classification."""
    outputs: int
    """How many values the model should give for one row."""
    fold: int | Literal["all"]
    per_step_outputs: bool = False
    """The input is a window of `sequences`, and the model may give an output for each of its steps."""
    columns: tuple[str, ...] = ()
    """A table's columns, in the order in which the model gets them."""
    categories: Mapping[str, int] = field(default_factory=dict, hash=False)
    """For each column of categories, in that order: its width if one-hot, or the rows that its embedding needs."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of the first input."""
        return self.input_shapes[0]


def stored_info(preprocessing: Mapping[str, Any], fold: int | str) -> ModelInfo:
    """Return what a fold's factory was told, from the content of its preprocessing.json."""
    columns = [(column, entry) for entry in preprocessing["inputs"] for column in entry.get("columns", ())]
    return ModelInfo(
        tuple(map(tuple, preprocessing["input_shapes"])),
        preprocessing["channels"],
        tuple(preprocessing["target_shape"]),
        preprocessing["task"],
        preprocessing["classes"] and tuple(preprocessing["classes"]),
        preprocessing["outputs"],
        "all" if fold == "all" else int(fold),
        preprocessing.get("per_step_outputs", False),
        tuple(column["name"] for column, _ in columns),
        {own["name"]: len(own["categories"]) + ("codes" in entry) for own, entry in columns if "categories" in own},
    )

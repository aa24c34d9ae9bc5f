"""A trial: one config with every default filled in, its data loaded and its parts found.

A loss may have parameters, such as ArcFace's centres. They become the model's, as "loss/<name>". The loss itself is no
layer of the model, since `nn.Sequential` would call it.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from parallel_trainer.config.built_in import OF_THE_LOSS
from parallel_trainer.config.optimization import Optimizer
from parallel_trainer.config.schema import Config, Metric
from parallel_trainer.config.sections import Part
from parallel_trainer.data.source import Source
from parallel_trainer.data.targets import Targets
from parallel_trainer.objectives.conventions import as_metric, check_argument_order
from parallel_trainer.optim.torch_adapter import requires_closure
from parallel_trainer.parts.loader import PartLoader, check_arguments
from parallel_trainer.runtime.augmenting import Augmentation
from parallel_trainer.runtime.calls import takes
from parallel_trainer.runtime.transformer import Transformer
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing
from parallel_trainer.training.types.shards import Subset

Function = Callable[..., Any]


class OptimizerCode(NamedTuple):
    """What an `optimizer` section names."""

    torch_class: Any  # if it is named by its path
    constraint: Function | None


class Transformed(NamedTuple):
    """A fold's fitted `data.preprocess`, and what that gives for the rows of the data, and of any test file."""

    transformer: Transformer
    values: np.ndarray
    test_values: np.ndarray | None


@dataclass(frozen=True)
class Scoring:
    """All that it takes to score outputs."""

    config: Config
    targets: Targets
    metrics: list[tuple[Metric, Function]]

    @functools.cached_property
    def positive(self) -> int:
        """Of two classes, the index of the one that the metrics score."""
        label = self.config.data.positive
        if label is not None:
            return class_index(label, self.targets.classes or ())
        return 1 if self.targets.positive is None else self.targets.positive

    @property
    def knows_positive(self) -> bool:
        return self.config.data.positive is not None or self.targets.positive is not None


@dataclass(frozen=True)
class Trial:
    number: int
    config: Config
    source: Source
    test_source: Source | None
    factory: Any  # a model's, or the model; or what `fit` names
    losses: list[Any]  # of each phase, or the only one: a function or `FromModel`. A LightningModule has none
    metrics: list[tuple[Metric, Function]]
    transform: Function | None
    optimizers: list[OptimizerCode]  # of each phase, or the only one
    layer_optimizers: dict[int, Any]  # by the number of the rule: the class, if it is named by its path
    scheduler: Any
    preprocess: Any = None  # a transformer, or what makes one
    augmentation: Augmentation | None = None
    transformed: Transformed | None = None  # if it is one fold's, and its sources give these inputs
    new_loss: Callable[[], Any] | None = None  # if the loss has parameters, since each model then needs its own
    declared: frozenset[str] = frozenset()  # the keys that the user's config sets
    on_gpus: bool = False

    @property
    def loss(self) -> Any:
        return self.losses[0] if self.losses else None

    @property
    def may_give_embeddings(self) -> bool:
        """Whether the way of training is one in which outputs are often no class scores."""
        return bool(self.config.joins_shards or self.config.phases or self.new_loss)

    @property
    def runs_code_on_weights(self) -> bool:
        """Whether an optimizer or a constraint is the user's own."""
        return self.config.model.lightning or any(map(any, self.optimizers)) or any(self.layer_optimizers.values())

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.config.train.precision == "float64" else torch.float32

    def source_of(self, subset: int) -> Source:
        return self.test_source if subset in (Subset.TEST, Subset.UNLABELLED) and self.test_source else self.source

    def with_inputs(self, transformed: Transformed | None) -> "Trial":
        def changed(source: Any, values: np.ndarray | None) -> Any:
            return source and source.with_input(values)

        if transformed is None:
            return self
        source, test = changed(self.source, transformed.values), changed(self.test_source, transformed.test_values)
        return replace(self, source=source, test_source=test, transformed=transformed)

    def check_data(self) -> None:
        for source in filter(None, (self.source, self.test_source)):
            source.check_unchanged()

    @functools.cached_property
    def scoring(self) -> Scoring:
        return Scoring(self.config, self.source.description.targets, self.metrics)

    @functools.cached_property
    def losses_take_weights(self) -> list[bool]:
        parts = [self.config.loss] if self.config.loss else [phase.loss for phase in self.config.phases]
        return [
            takes(getattr(loss, "forward", loss), "weights") and "weights" not in part.args
            for loss, part in zip(self.losses, parts, strict=True)
        ]


def load_trial(number: int, config: Config, source: Source, test_source: Source | None, loader: PartLoader) -> Trial:
    """Find the parts of a resolved config."""

    def optional(part: Part | None, key: str) -> Function | None:
        return loader.function(part, key) if part else None

    def torch_class(part: Part | None, key: str) -> Any:
        if part is None:
            return None
        found = loader.find(part, key)
        # The decay of a line search is ours to add, whether or not its class knows of any.
        own = {
            name: value for name, value in part.args.items() if name != "weight_decay" or not requires_closure(found)
        }
        check_arguments(found, part.model_copy(update={"args": own}), key, complete=False)
        return found

    def optimizer_code(own: Optimizer, key: str) -> OptimizerCode:
        return OptimizerCode(torch_class(own.part, key), optional(own.constraint, f"{key}.constraint"))

    factory = loader.find(config.fit, "fit") if config.fit else loader.find(config.model, "model")
    if not (config.fit or isinstance(factory, nn.Module)):
        check_arguments(factory, config.model, "model", complete=True, supplied="info")
    losses: list[Any] = [loader.function(phase.loss, f"phases.{at}.loss") for at, phase in enumerate(config.phases)]
    if config.loss is not None:
        losses = [loader.function(config.loss, "loss")]
        check_argument_order(losses[0], config.loss.name, "loss")
    optimizers = {f"phases.{at}.optimizer": phase.optimizer for at, phase in enumerate(config.phases)}
    rules = {at: rule.optimizer for at, rule in enumerate(config.layers) if rule.optimizer}
    trial = Trial(
        number,
        config,
        source,
        test_source,
        factory,
        losses,
        [
            (metric, as_metric(loader.function(metric, f"metrics.{at}"), metric.name, f"metrics.{at}"))
            for at, metric in enumerate(config.metrics or [])
        ],
        optional(config.data.transform, "data.transform"),
        [optimizer_code(own, key) for key, own in (optimizers or {"optimizer": config.optimizer}).items()],
        {at: torch_class(own.part, f"layers.{at}.optimizer") for at, own in rules.items()},
        torch_class(config.schedule.part if config.schedule else None, "schedule"),
        config.data.preprocess and loader.find_for_saved(config.data.preprocess, "data.preprocess"),
    )
    if augment := config.evaluation.augment:
        transform, targets = loader.function(augment, "evaluation.augment"), source.description.targets
        trial = replace(
            trial, augmentation=Augmentation(transform, augment.times, targets.task, targets.shape, trial.dtype)
        )
    return _with_loss_modules(trial, loader)


def _with_loss_modules(trial: Trial, loader: PartLoader) -> Trial:
    part = trial.config.loss
    for at, module in enumerate(trial.losses):
        if not isinstance(module, nn.Module):
            continue
        module.to(trial.dtype)
        if not any(parameter.requires_grad for parameter in module.parameters()):
            continue
        if part is None:
            raise InputError("A phase's loss has parameters. Move them into the model.", f"phases.{at}.loss")
        found = loader.find(part, "loss")
        new = functools.partial(found, **part.args) if inspect.isclass(found) else lambda: copy.deepcopy(module)  # noqa: B023
        return replace(trial, new_loss=new)
    return trial


def class_index(label: Any, classes: Sequence[Any]) -> int:
    """YAML reads 1 as a number, where a table's label may be the text "1"."""
    for index, own in enumerate(classes):
        if own == label or str(own) == str(label):
            return index
    raise InputError(f"data.positive is {label!r}, but the classes are {listing(classes)}. Name one.", "data.positive")


_ATTRIBUTE = "parallel_trainer_loss"


def adopt_loss(model: nn.Module, loss: nn.Module) -> None:
    vars(model)[_ATTRIBUTE] = [loss]
    for name, parameter in loss.named_parameters():
        model.register_parameter(OF_THE_LOSS + name.replace(".", "/"), parameter)


def losses_of(trial: Trial, model: nn.Module) -> list[Any]:
    """Return the losses that go with this model."""
    own: list[Any] = vars(model)[_ATTRIBUTE] if trial.new_loss else trial.losses
    return own


def loss_modules(trial: Trial, model: nn.Module) -> list[nn.Module]:
    return [loss for loss in losses_of(trial, model) if isinstance(loss, nn.Module)]

"""A forward pass through the model and the loss, which ends in the loss's terms.

An error from the user's code keeps its traceback, and gains notes: the shard, and any setting that fixes it.
"""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parallel_trainer.config.schema import Config
from parallel_trainer.objectives.losses import FromModel
from parallel_trainer.objectives.terms import Term, terms_of
from parallel_trainer.runtime.calls import call, model_output, pick
from parallel_trainer.support.errors import LESS_MEMORY, lacks_memory
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial, loss_modules, losses_of
from parallel_trainer.training.passes import lightning
from parallel_trainer.training.types.reduction import TermGroup
from parallel_trainer.training.types.shards import Shard, Subset


class Given(NamedTuple):
    """What a shard's forward pass is given."""

    inputs: Any
    target: Any
    weights: Tensor | None  # of the rows
    rows: int


class Pass(NamedTuple):
    """What one forward pass gave. `output` is None where the model gave only losses."""

    output: Any
    target: Any
    terms: list[Term]
    state: Any = None  # that a recurrent model carries on
    unscored: Any = None  # the states of the torchmetrics that a LightningModule logged


def shard_pass(fold: Fold, model: nn.Module, given: Given, shard: Shard) -> Pass:
    """Take a shard through the model and its loss, its phase's loss, or a LightningModule's step."""
    trial, config = fold.trial, fold.config
    if shard.subset == Subset.UNLABELLED:
        return Pass(_predicted(trial, model, given), given.target, [])
    if not config.has_own_steps:
        return _forward(trial, model, given, shard)
    if shard.subset == Subset.TRAINING:
        if config.phases:
            return Pass(None, given.target, _phase_terms(trial, model, given, shard.phase, shard.subset))
        return Pass(None, given.target, lightning.training_terms(model, given[:2], given.rows, shard))
    output, terms, unscored = None, [], None
    if trial.metrics:
        output = _predicted(trial, model, given)
    if config.phases:
        with torch.enable_grad():  # for a gradient penalty
            found = (
                term for at in range(len(config.phases)) for term in _phase_terms(trial, model, given, at, shard.subset)
            )
            terms = [term._replace(total=term.total.detach()) for term in found]
    else:
        terms, unscored = lightning.validation_terms(model, given[:2], given.rows, shard)
    return Pass(output, given.target, terms, unscored=unscored)


def _predicted(trial: Trial, model: nn.Module, given: Given) -> Any:
    targets_as = trial.loss.targets_as if isinstance(trial.loss, FromModel) else None
    predict = functools.partial(model_output, model, field=trial.config.model.output, targets_as=targets_as)
    return trial.augmentation.mean(predict, given.inputs, given.rows) if trial.augmentation else predict(given.inputs)


def defers_loss(config: Config, shard: Shard) -> bool:
    """Whether the loss is left until the other shards' outputs are there."""
    return config.joins_shards and (shard.shards_in_batch > 1 or shard.subset != Subset.TRAINING)


def _forward(trial: Trial, model: nn.Module, given: Given, shard: Shard) -> Pass:
    (inputs, target, weights, rows), loss, field, subset = given, trial.loss, trial.config.model.output, shard.subset
    is_augmented = trial.augmentation is not None and subset != Subset.TRAINING
    mean = _predicted(trial, model, given) if is_augmented else None
    if not isinstance(loss, FromModel):
        output = mean if is_augmented else pick(call(model, inputs), field, "model.output")
        is_scored = not defers_loss(trial.config, shard)
        return Pass(output, target, score(trial, model, output, target, rows, weights, subset) if is_scored else [])
    whole = call(model, inputs, **({loss.targets_as: target} if loss.targets_as else {}))
    if loss.field is None and subset == Subset.TRAINING:
        return Pass(None, target, terms_of(whole, rows, weights, is_training=True))
    value = pick(whole, loss.field, "loss.args.field") if loss.field is not None else {}
    return Pass(
        mean if is_augmented else pick(whole, field, "model.output"),
        target,
        terms_of(value, rows, weights, is_training=subset == Subset.TRAINING),
    )


def score(
    trial: Trial, model: nn.Module, output: Any, target: Any, rows: int, weights: Tensor | None, subset: int
) -> list[Term]:
    if trial.new_loss:
        for module in loss_modules(trial, model):
            if module.training != (subset == Subset.TRAINING):
                module.train(not module.training)
    if trial.config.loss and trial.config.loss.targets and isinstance(target, Tensor):
        is_reshaped = trial.config.loss.targets == "like_output" and getattr(output, "numel", int)() == target.numel()
        target = (target.reshape(output.shape) if is_reshaped else target).to(trial.dtype)
    return _terms(trial, model, 0, (output, target), rows, weights, subset)


def _phase_terms(trial: Trial, model: nn.Module, given: Given, phase: int, subset: int) -> list[Term]:
    return _terms(trial, model, phase, (model, given.inputs, given.target), given.rows, given.weights, subset)


def _terms(
    trial: Trial,
    model: nn.Module,
    phase: int,
    arguments: tuple[Any, ...],
    rows: int,
    weights: Tensor | None,
    subset: int,
) -> list[Term]:
    loss, phases = losses_of(trial, model)[phase], trial.config.phases
    title = f"loss/{phases[phase].name}" if phases else "loss"
    is_training = subset == Subset.TRAINING
    if weights is None or not trial.losses_take_weights[phase]:
        return terms_of(loss(*arguments), rows, weights, title, is_training=is_training)
    terms = terms_of(loss(*arguments, weights=weights), rows, None, title)
    if not is_training or phases or trial.config.joins_shards or all(term.by_rows for term in terms):
        return terms
    with torch.no_grad():  # for the weights that the terms have without the rows' own, as in `terms_of`
        plain = terms_of(loss(*arguments, weights=torch.ones_like(weights)), rows, None, title)
    pairs = zip(terms, plain, strict=True)
    return [Term(*term[:2], own.weight, *term[3:]) if term.is_trained else term for term, own in pairs]


def precision(trial: Trial, device_type: str, *, caches: bool) -> AbstractContextManager[Any]:
    """A shard that waits for others must not cache the casts of weights: they would clear that cache as they end."""
    if trial.config.train.precision != "bfloat16":
        return nullcontext()
    return torch.autocast(device_type, torch.bfloat16, cache_enabled=caches)


def term_groups(terms: list[Term], counts: Callable[[Term], bool] = lambda term: True) -> dict[TermGroup, Tensor]:
    """Return the sums to take the gradient of: one for the terms that count by rows, and one for each other."""
    by_rows = tuple(sorted([term.name for term in terms if term.by_rows and term.is_trained]))
    groups: dict[TermGroup, Tensor] = {}
    for term in terms:
        if term.total.requires_grad and counts(term):
            group = by_rows if term.by_rows else (term.name,)
            groups[group] = groups[group] + term.total if group in groups else term.total
    return groups


@contextmanager
def explaining_errors(shard: object, config: Config) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"Raised in {shard}.")
        add_hints(error, config)
        raise


def add_hints(error: Exception, config: Config) -> None:
    text = str(error)
    if lacks_memory(error):
        error.add_note(LESS_MEMORY)
    if config.train.channels_last and "view size is not compatible" in text:
        error.add_note("Use .reshape in place of .view, or set train.channels_last to false.")
    if re.search("desired output type Long|Found dtype Long but expected", text):
        error.add_note("Class indices are integers. For the labels as floats, set data.encode_labels to false.")
    if re.search("only supports boolean masks|condition to be a boolean|bitwise.*for 'Float'|byte or bool", text):
        error.add_note("An input of booleans reaches the model as floats, unless data.input_types makes it bool.")
    if re.search(r"forward\(\) missing \d+ required positional", text):
        error.add_note("Inputs that are a tuple become forward's arguments, and a list is passed as one.")
    if config.loss and re.search("takes 1 positional argument but 2", text):
        error.add_note("A loss is called with the output and the target, also where data.targets is empty.")
    if config.data.task == "regression" and re.search("target dtype to be Long|scalar type Long but found", text):
        error.add_note(
            "The task is regression, whose targets are floats. For classes, set data.task to classification."
        )

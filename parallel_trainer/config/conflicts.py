"""Settings from different sections that cannot work together."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from parallel_trainer.config import built_in

if TYPE_CHECKING:
    from parallel_trainer.config.schema import Config


_OF_THE_TRAINERS_DATA = ("encode_labels", "encode_categories", "normalize", "normalize_targets", "transform")
_USED_BY_FIT = (
    *("seed", "data", "fit", "metrics", "split", "workers", "callbacks"),
    *("train.math_threads", "train.portable", "train.strict"),
    *("evaluation.shard_size", "evaluation.rank_by", "checkpoint.every_seconds"),
)


def is_used_by_fit(key: str) -> bool:
    def lies_in(sections: Iterable[str]) -> bool:
        return any(f"{key}.".startswith(f"{section}.") for section in sections)

    return lies_in(_USED_BY_FIT) and not lies_in(f"data.{name}" for name in _OF_THE_TRAINERS_DATA)


def conflicts(config: "Config") -> Iterator[str]:
    """Yield a sentence for each, with its fix."""
    titles = ["loss", *(metric.title for metric in config.metrics or [])]
    if repeated := [title for title in titles if titles.count(title) > 1]:
        yield f'two metrics are called "{repeated[0]}". Give the metric a label of its own.'
    if config.warm_start and config.warm_start.first_epoch > config.train.epochs:
        yield "warm_start.first_epoch lies past train.epochs. Raise train.epochs."
    if config.train.ema and config.optimizer.first_averaged_epoch:
        yield "train.ema and the optimizer's running mean both average the weights. Keep one of them."
    no_loss = config.loss and config.loss.name == "model" and config.loss.args.get("field") is None
    if no_loss and config.chooses_epoch and config.evaluation.monitor.startswith("loss"):
        yield "this model gives no loss in evaluation, so that cannot choose. Set evaluation.monitor to a metric."
    if not config.data.encode_labels and config.has_built_in_loss:
        yield "the built-in losses take class indices. Remove data.encode_labels, or name a loss of your own."
    if not config.data.target_names and config.has_built_in_loss:
        yield "data.targets is empty, but the built-in losses need targets. Name them, or a loss of your own."
    if others := [name for name in config.evaluation.better if not name.startswith(built_in.LOGGED)]:
        yield f"evaluation.better is for logged values. Write log/{others[0]}, or set that metric's own `better`."
    if config.data.validation and (key := _chosen_split_key(config)):
        yield f"data.validation is the only fold, so split.{key} has no effect. Remove it."
    if config.model.is_built_in and config.model.name != "table":
        if config.data.encode_categories == "codes":
            yield f"{config.model.name} has no embeddings for category codes. Remove data.encode_categories."
        if config.data.missing == "nan":
            yield f"{config.model.name} cannot take missing values. Remove data.missing, or use the model `table`."
    if config.data.permute_targets is not None and config.split.is_in_time:
        yield "rows in time depend on their neighbours, so shuffled targets do not show what chance would score."
    if config.train.drop_last and config.is_endless:
        yield "train.drop_last has no effect on an endless stream, whose batches are all full. Remove it."
    if config.sampler and not config.train.shuffle:
        yield "train.shuffle has no effect beside a sampler, which decides the order. Remove it."
    if config.split.bag and config.fit:
        yield "split.bag is for a model that the trainer trains. A fit can bag its own, with fold.train.split."
    if config.split.bag and not config.evaluation.outputs:
        yield "split.bag averages the members' outputs, but evaluation.outputs is false. Remove one of them."
    joined = [metric.title for metric in config.metrics or [] if not metric.is_per_row]
    if joined and not config.evaluation.outputs:
        yield f"{joined[0]} needs all the outputs, but evaluation.outputs is false. Use a metric with per_row: true."
    yield from _optimizer_conflicts(config)
    yield from _sequence_conflicts(config)
    yield from _step_conflicts(config)


def _chosen_split_key(config: "Config") -> str | None:
    """Return a key of `split` that a given validation set leaves without effect."""
    chosen = config.split.model_dump(
        exclude={"seed", "test", "inner", "bag", "nested", "group_duplicates", "allow_overlap"}, exclude_defaults=True
    )
    return None if chosen in ({}, {"kind": "holdout"}) else min(chosen)


def _sequence_conflicts(config: "Config") -> Iterator[str]:
    if config.sequences is None:
        if config.sampler and config.sampler.name not in ("permuted", "balanced"):
            yield f"the {config.sampler.name} sampler draws windows of videos. Add a sequences section."
        return
    usable = {"path", "task", "classes", "positive", "channels", "normalize", "transform", "cache"}
    for key in sorted(config.data.model_dump(exclude_defaults=True).keys() - usable):
        yield f"data.{key} has no effect on sequences, whose rows are frames and whose groups are videos. Remove it."
    if config.evaluation.augment:
        yield "evaluation.augment is for rows that stand alone, and not for sequences. Remove it."
    whole_window = config.model.name in ("mlp", "cnn") and not config.sequences.per_step
    if whole_window and config.sequences.length % min(config.sequences.truncate or 1, config.sequences.length):
        yield f"{config.model.name} takes one number of steps, so sequences.truncate must divide sequences.length."
    if config.sequences.pixel_mean and config.data.normalize != "none":
        yield "sequences.pixel_mean and data.normalize both centre the frames. Keep one of them."
    if config.loss and config.loss.name == "model":
        yield "a model's own losses cannot be masked or cut over time. Give the model's outputs to a loss."
    if config.is_streaming and config.train.batches_per_round > 1:
        yield "a stream's next chunk needs the state that this one leaves. Set train.batches_per_round to 1."
    if config.is_streaming and config.sequences.step != 1:
        yield "a stream visits every frame in turn. Remove sequences.step; sequences.every thins the frames out."
    if config.sequences.validation and (chosen := _chosen_split_key(config)):
        yield f"sequences.validation is the only fold, so split.{chosen} has no effect. Remove it."


def _optimizer_conflicts(config: "Config") -> Iterator[str]:
    optimizer, schedule, regimes = config.optimizer, config.schedule, config.regimes
    if optimizer.name in built_in.LINE_SEARCHES:
        yield from closure_conflicts(config, is_line_search=True)
    if optimizer.name == "cg" and (schedule or regimes):
        yield "cg has no learning rate for a schedule or a regime to set. Remove them, or use lbfgs."
    has_momentum = optimizer.momentum or optimizer.args.get("momentum")
    if not has_momentum and any(regime.momentum is not None for regime in regimes):
        yield f"a regime sets a momentum, but {optimizer.name} has none. Remove it, or set optimizer.momentum above 0."
    if schedule and schedule.last_epoch is not None and schedule.last_epoch < config.train.epochs:
        yield f"{schedule.name} ends before epoch {config.train.epochs}. Lengthen it, or lower train.epochs."
    if schedule and schedule.rates and optimizer.lr not in (None, schedule.rates[0][1]):
        yield f"optimizer.lr has no effect, since {schedule.name} lists the rates. Remove it."


def closure_conflicts(config: "Config", *, is_line_search: bool) -> Iterator[str]:
    name = config.optimizer.name
    if config.train.batches_per_round > 1:
        yield f"{name} computes each batch again as it moves the weights. Set train.batches_per_round to 1."
    if is_line_search and any(rule.lr_factor is not None for rule in config.layers):
        yield f"{name} takes one step for all layers, so lr_factor cannot apply. Remove it from layers."
    if any(rule.optimizer for rule in config.layers):
        yield f"{name} takes one step for all layers, so none can have its own optimizer. Remove it from layers."


def _step_conflicts(config: "Config") -> Iterator[str]:
    """What cannot go with a whole-batch loss, with phases, or with a LightningModule's own steps."""
    loss = config.loss
    if loss and loss.max_rows and not config.joins_shards:
        yield "loss.max_rows is for a whole-batch loss. Remove it, or set loss.whole_batch."
    if loss and loss.whole_batch and loss.name == "model":
        yield "a model's own losses see one shard. For loss.whole_batch, give its outputs to a loss of your own."
    if loss and loss.name == "cox" and (config.data.normalize_targets != "none" or config.data.classes):
        yield "cox takes times and events as they are. Remove data.normalize_targets and data.classes."
    if config.sequences and (config.joins_shards or config.has_own_steps):
        yield "sequences apply a loss to each shard's steps in time. For other losses, give the windows as a Dataset."
    if config.has_own_steps:
        yield from _own_step_conflicts(config, "phases" if config.phases else "model.lightning")
    if config.phases:
        yield from _phase_conflicts(config)
    elif config.model.lightning:
        yield from _lightning_conflicts(config)


def _own_step_conflicts(config: "Config", key: str) -> Iterator[str]:
    if config.loss:
        yield f"loss has no effect beside {key}. Remove it."
    if config.regimes:
        yield f"a regime sets the rate of `optimizer`, which is not used beside {key}. Remove the regimes."
    if config.train.metrics:
        yield f"beside {key}, train.metrics has no outputs to score. Have the loss log its values instead."
    if config.train.batches_per_round > 1 and config.phases:
        yield "each phase needs the weights that the one before leaves. Set train.batches_per_round to 1."


def _phase_conflicts(config: "Config") -> Iterator[str]:
    names = [phase.name for phase in config.phases]
    if repeated := [name for name in names if names.count(name) > 1]:
        yield f'two phases are called "{repeated[0]}". Rename one.'
    if all(phase.every > 1 for phase in config.phases):
        yield "some batches would train nothing. Let one of the phases run on every batch."
    if given := list(config.optimizer.model_dump(exclude_defaults=True)):
        yield f"optimizer.{given[0]} has no effect beside phases. Move it into the optimizer of a phase."
    if config.schedule and config.schedule.rates:
        yield f"{config.schedule.name} lists one rate for all phases. Choose a schedule that scales each one's own."
    if config.model.lightning:
        yield "phases take the place of a LightningModule's steps. Remove them, or model.lightning."


def _lightning_conflicts(config: "Config") -> Iterator[str]:
    unused = [f"optimizer.{key}" for key in config.optimizer.keys_of_the_rule]
    if config.schedule:
        unused.append("schedule")
    for index, rule in enumerate(config.layers):
        own = rule.model_dump(include={"lr_factor", "decay_factor", "optimizer"}, exclude_none=True)
        unused += [f"layers.{index}.{key}" for key in own]
    if unused:
        yield f"{unused[0]} has no effect, since configure_optimizers decides. Remove it, or model.lightning."

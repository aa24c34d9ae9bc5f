"""Settings that cannot go with a whole-batch loss, with phases, or with a LightningModule's own steps."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from parallel_trainer.config.schema import Config


def step_conflicts(config: "Config") -> Iterator[str]:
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
    if config.early_stopping and config.early_stopping.regimes:
        yield f"a regime sets the rate of `optimizer`, which is not used beside {key}. Remove the regimes."
    if config.train.metrics:
        yield f"beside {key}, train.metrics has no outputs to score. Have the loss log its figures instead."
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
    unused = [f"optimizer.{key}" for key in config.optimizer.keys_of_the_rule] + ["schedule"] * bool(config.schedule)
    for index, rule in enumerate(config.layers):
        own = rule.model_dump(include={"lr_factor", "decay_factor", "optimizer"}, exclude_none=True)
        unused += [f"layers.{index}.{key}" for key in own]
    if unused:
        yield f"{unused[0]} has no effect, since configure_optimizers decides. Remove it, or model.lightning."

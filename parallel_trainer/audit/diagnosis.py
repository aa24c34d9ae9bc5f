"""From two logs of digests that differ to the first thing that differed, and its likely fix."""

from collections.abc import Iterator
from dataclasses import replace

from parallel_trainer.audit.digests import Call, DigestLog, Observation, ProbeLog
from parallel_trainer.config.schema import Config
from parallel_trainer.interface.audit import Cause, Stage
from parallel_trainer.support.text import listing
from parallel_trainer.training.types.shards import Subset

_RANDOM = (
    "Draw random numbers from the global generators of torch, NumPy or random, which are seeded for each shard, "
    "and never from os.urandom, the clock, the process id or a generator of your own."
)
_STATE = "Keep nothing from one call to the next: each worker has its own copy, and a resume starts it again."
_BUFFER = "Keep state in a buffer (register_buffer), or follow the epoch with set_epoch(epoch)."
_OWN_GENERATOR = "A generator of its own needs a method set_random_seed(seed), which is called for each shard."

# What to say when no probe can say more.
_GENERAL: dict[Stage, tuple[str, str]] = {
    "data": ("The data differs each time that it is loaded", f"{_RANDOM} Sort any list of files."),
    "initial weights": ("The initial weights differ", f"Look at the model's factory. {_RANDOM}"),
    "module": ("The model's outputs differ", f"{_RANDOM} {_BUFFER}"),
    "loss": ("The loss differs", f"{_RANDOM} {_STATE}"),
    "gradient": ("A gradient differs", f"Look at custom autograd functions and backward hooks. {_RANDOM} {_STATE}"),
    "buffers": ("The model leaves other values in its buffers", _RANDOM),
    "update": (
        "The update differs, though the gradients before it agree",
        f"Look at optimizer.constraint, set_epoch, and any optimizer or schedule of your own. {_RANDOM} "
        "An optimizer must keep all its state in its state_dict; the others must keep none.",
    ),
    "metrics": ("A metric differs, though the model's outputs agree", f"{_RANDOM} {_STATE}"),
}


def agree(a: DigestLog, b: DigestLog) -> bool:
    return (a.calls, a.ending, a.fingerprint) == (b.calls, b.ending, b.fingerprint)


def first_call(a: DigestLog, b: DigestLog) -> int:
    """Return the index of the first call that differs, or the number of calls if none does."""
    pairs = enumerate(zip(a.calls, b.calls, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), min(len(a.calls), len(b.calls)))


def find_cause(
    scenario: str, config: Config, a: DigestLog, b: DigestLog, probes: tuple[ProbeLog, ProbeLog] | None = None
) -> Cause | None:
    """Return the first difference in the order of computing."""
    for index, (ours, theirs) in enumerate(zip(a.calls, b.calls, strict=False)):
        for cause in _within(scenario, config, ours, theirs, probes, is_first=index == 0):
            return replace(cause, epoch=ours.epoch, round=ours.round or None)
    ending = [stage for stage in a.ending if a.ending[stage] != b.ending.get(stage)]
    return None if agree(a, b) else _general(scenario, (ending or ["update"])[0])


def _within(
    scenario: str, config: Config, a: Call, b: Call, probes: tuple[ProbeLog, ProbeLog] | None, *, is_first: bool
) -> Iterator[Cause]:
    for name in a.weights:
        if a.weights[name] != b.weights.get(name):
            yield _general(scenario, "initial weights" if is_first else "update", name or None)
    if a.shards != b.shards:  # only metrics can steer one run to another round than the other's
        yield _general(scenario, "data" if is_first else "metrics")
    if probes is not None:
        for where in a.shards:
            ours, theirs = (side.take(where) for side in probes)
            for at, (observation, other) in enumerate(zip(ours, theirs, strict=False)):
                if observation[:3] != other[:3]:
                    batch = where[2] + 1 if where[0] == Subset.TRAINING else None
                    cause = Cause(scenario, *_blame(config, observation, ours[:at], probes[0]))
                    yield replace(cause, batch=batch, shard=where[3] + 1, rows=ours[0].detail)
    for stage in a.results:
        if a.results[stage] != b.results.get(stage):
            yield _general(scenario, stage)


def _blame(
    config: Config, observation: Observation, before: list[Observation], probes: ProbeLog
) -> tuple[Stage, str | None, str, str]:
    if observation.kind == "data":
        parts = dict(config.parts())
        # An item of the user's own class has no digest, so a dataset's fault may show only once items are stacked.
        key = (
            "data.dataset" if observation.name == "data.collate" and observation.name not in parts else observation.name
        )
        if key not in parts:
            return "data", None, *_GENERAL["data"]
        finding = f"{key} ({parts[key].name}) gives other values for the same rows"
        return "data", key, finding, f"{_RANDOM} {_OWN_GENERATOR} {_STATE}"
    if observation.kind in ("input", "output"):
        finding = f"{_module(observation)} computes other values from the same inputs"
        fix = _RANDOM
        if changed := probes.changed.get(observation.name):
            fix = f"Its calls change the plain attribute {listing(changed)}. {_BUFFER}"
        elif generators := probes.generators.get(observation.name):
            fix = f"It has a generator in {listing(generators)}. {_RANDOM}"
        return "module", observation.name, finding, fix
    if observation.kind == "parameter":
        finding = f'The gradient of "{observation.name}" differs, though all before it agrees'
        return "gradient", observation.name, finding, _GENERAL["gradient"][1]
    # The gradient at a module's output was made by whatever the backward pass went through just before.
    if earlier := [seen for seen in before if seen.kind == "backward"]:
        finding = f"The backward pass differs in or just before {_module(earlier[-1], 'the')}"
        return "gradient", earlier[-1].name, finding, _GENERAL["gradient"][1]
    return "loss", "loss", "The loss gives another gradient for the same outputs", _GENERAL["loss"][1]


def _module(observation: Observation, article: str = "The") -> str:
    name = f'module "{observation.name}"' if observation.name else "model"
    return f"{article} {name} ({observation.detail})"


def _general(scenario: str, stage: Stage, name: str | None = None) -> Cause:
    finding, fix = _GENERAL[stage]
    return Cause(scenario, stage, name, f'{finding}, first in "{name}"' if name else finding, fix)

"""`verify`: trains a fold in several ways that must not matter, and finds out why if one does."""

import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from parallel_trainer.audit.diagnosis import agree, find_cause, first_call
from parallel_trainer.audit.findings import Cause, Scenario, Verification
from parallel_trainer.audit.probe import Sightings
from parallel_trainer.audit.scenario import Context, Leg, Taken, take
from parallel_trainer.audit.trace import Address
from parallel_trainer.engine.template import Template
from parallel_trainer.errors import counted
from parallel_trainer.experiment.events import Emit, Notice
from parallel_trainer.experiment.requests import TrainRequest
from parallel_trainer.experiment.setting import local_setting
from parallel_trainer.experiment.signals import stops_raised

STEPS = 100
"""Unless the whole fold is asked for, or is shorter."""

_PROBED_ROUNDS = 100  # on each side of the first difference: a fault that comes by chance may move


def verify_experiment(request: TrainRequest, counts: Sequence[int], full: bool, emit: Emit) -> Verification:
    """Raises if the first scenario cannot be trained. Another's failure is part of the result."""
    context = Context(request, local_setting(request.gpus).gpus, None if full else STEPS)
    with closing(Template(context)) as template, stops_raised(), tempfile.TemporaryDirectory("-verify") as scratch:
        bench = _Bench(template, Path(scratch), emit)
        first = [Leg(counts[0])]
        reference = bench.add(counted(counts[0], "worker"), first)
        if reference.error is not None:
            raise reference.error
        warnings = list(dict.fromkeys([*reference.warnings, *_idle_workers(reference, counts)]))
        for warning in warnings:
            emit(Notice(warning, warning=True))
        failed = []
        for name, legs in _scenarios(counts, reference.trace.steps // 2):
            taken = bench.add(name, legs, reference)
            if not bench.scenarios[-1].agrees:
                failed.append((name, legs, taken))
        cause = None
        if failed:
            name, legs, taken = min(failed, key=lambda entry: first_call(reference.trace, entry[2].trace))
            emit(Notice(f'Training "{name}" and the first scenario again, to look inside their shards.'))
            cause = bench.investigate(request, name, (first, legs), (reference, taken))
    fold, steps = (request.folds or [1])[0], reference.trace.steps
    return Verification(request.trials[0], fold, steps, reference.complete, bench.scenarios, cause, warnings)


def _scenarios(counts: Sequence[int], halfway: int) -> Iterator[tuple[str, list[Leg]]]:
    first, last = counts[0], counts[-1]
    yield f"{counted(first, 'worker')}, again", [Leg(first)]
    for count in counts[1:]:
        yield counted(count, "worker"), [Leg(count)]
    if halfway:
        yield f"{counted(last, 'worker')}, one killed after step {halfway}", [Leg(last, kill_after=halfway)]
    name = f"{counted(first, 'worker')}, stopped after step {halfway}, resumed on {last}"
    yield name, [Leg(first, stop_after=halfway), Leg(last)]


def _idle_workers(reference: Taken, counts: Sequence[int]) -> Iterator[str]:
    if reference.appetite == 1 and max(counts) > 1:
        yield (
            "A round has 1 shard, so one worker trains in every scenario. A smaller train.shard_size or a larger "
            "train.batches_per_round would feed more."
        )


class _Bench:
    def __init__(self, template: Template, scratch: Path, emit: Emit) -> None:
        self.scenarios: list[Scenario] = []
        self._template, self._scratch, self._emit = template, scratch, emit

    def add(self, name: str, legs: list[Leg], reference: Taken | None = None) -> Taken:
        self._emit(Notice(f"Training on {name}."))
        started, taken = time.monotonic(), self._take(legs)[0]
        agrees = taken.error is None and agree((reference or taken).trace, taken.trace)
        seconds, error = round(time.monotonic() - started, 2), str(taken.error) if taken.error else None
        self.scenarios.append(Scenario(name, agrees, taken.trace.fingerprint, seconds, error))
        return taken

    def investigate(
        self, request: TrainRequest, name: str, legs: tuple[list[Leg], list[Leg]], runs: tuple[Taken, Taken]
    ) -> Cause | None:
        """Train two scenarios that differ again, under a probe."""
        config, (reference, other) = request.config.trials[request.trials[0] - 1], (run.trace for run in runs)
        index = first_call(reference, other)
        if runs[1].error is not None and index == len(other.calls):
            cure = "Run train in that way, and mend what it reports."
            return Cause(name, "failure", None, f"Training failed: {runs[1].error}", cure, round=other.rounds or None)
        middle = reference.calls[min(index, len(reference.calls) - 1)].round
        addresses = {at for call in reference.calls if abs(call.round - middle) <= _PROBED_ROUNDS for at in call.shards}
        (a, seen_a), (b, seen_b) = (self._take(each, addresses) for each in legs)
        if cause := find_cause(name, config, a.trace, b.trace, (seen_a, seen_b)):
            return cause
        cause = find_cause(name, config, reference, other)
        return cause and replace(cause, finding=f"{cause.finding}, but not when both were trained again")

    def _take(self, legs: list[Leg], probed: Collection[Address] = ()) -> tuple[Taken, Sightings]:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        taken, sightings = take(self._template, legs, folder, probed), Sightings(folder)
        shutil.rmtree(folder, ignore_errors=True)
        return taken, sightings

"""`verify`: trains a fold in several ways that must not matter, and finds out why if one does."""

import itertools
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Literal

from parallel_trainer.audit.diagnosis import agree, find_cause, first_call
from parallel_trainer.audit.digests import Address, ProbeLog
from parallel_trainer.audit.scenario import Context, ScenarioResult, Segment, run_scenario
from parallel_trainer.config.schema import Config
from parallel_trainer.config.trials import Points
from parallel_trainer.execution.local import local_resources
from parallel_trainer.experiment.experiment import prepare
from parallel_trainer.interface.audit import Cause, Scenario, Verification
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.interface.requests import TrainRequest, pick_trial
from parallel_trainer.processes.fork_server import ForkServer
from parallel_trainer.processes.forked_call import call_in_fork
from parallel_trainer.processes.signals import raising_on_stop_signals
from parallel_trainer.storage.results.summary import best_trial_note
from parallel_trainer.support.environment import EAGER
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted
from parallel_trainer.sweeps.trials import requested_trials

STEPS = 100
"""Unless the whole fold is asked for, or is shorter."""

_PROBED_ROUNDS = 100  # on each side of the first difference: a fault that comes by chance may move


def verify_experiment(request: TrainRequest, counts: Sequence[int], full: bool, emit: Emit) -> Verification:
    """Raises if the first scenario cannot be trained. Another's failure is part of the result."""
    gpus = local_resources(request.gpus, request.portable).gpus
    trial, request = _with_its_trial(request, emit)
    context = Context(request, trial, gpus, None if full else STEPS)
    with (
        closing(ForkServer(context)) as fork_server,
        raising_on_stop_signals(),
        tempfile.TemporaryDirectory("-verify") as scratch,
    ):
        scenarios = _Scenarios(fork_server, Path(scratch), emit)
        counts = [1] if request.config.trials[trial - 1].fit else counts  # which is one process
        first = [Segment(counts[0])]
        reference = scenarios.add(counted(counts[0], "worker"), first)
        if reference.error is not None:
            raise reference.error
        warnings = list(dict.fromkeys([*reference.warnings, *_idle_workers(reference, counts)]))
        for note in reference.notes:
            emit(Notice(note))
        for warning in warnings:
            emit(Notice(warning, warning=True))
        failed = []
        if reference.epochs:
            time.sleep(1)  # so that a seed from the clock's seconds is another
        for name, segments in _scenarios(counts, reference.log.steps // 2):
            result = scenarios.add(name, segments, reference)
            if not scenarios.scenarios[-1].agrees:
                failed.append((name, segments, result))
        cause = None
        if reference.epochs:
            if failed:
                name, _, result = failed[0]
                cause = _cause_in_fit(name, reference, result)
        elif failed:
            name, segments, result = min(failed, key=lambda entry: first_call(reference.log, entry[2].log))
            emit(Notice(f'Training "{name}" and the first scenario again, to look inside their shards.'))
            cause = scenarios.investigate(
                request.config.trials[trial - 1], name, (first, segments), (reference, result)
            )
        else:
            cause = scenarios.add_faster("traced", reference) or scenarios.add_faster("stacked", reference)
    fold, steps = (request.folds or [1])[0], reference.log.steps
    return Verification(trial, fold, steps, reference.complete, scenarios.scenarios, cause, warnings)


def _cause_in_fit(name: str, reference: ScenarioResult, other: ScenarioResult) -> Cause:
    if other.error is not None:
        return Cause(name, "failure", None, f"Training failed: {other.error}", "Run train, and fix what it reports.")
    if reference.log.ending["data"] != other.log.ending["data"]:
        return Cause(name, "data", None, "The data differs each time that it is loaded", "Seed it, and sort its files.")
    pairs = enumerate(itertools.zip_longest(reference.epochs, other.epochs), 1)
    epoch = next((number for number, (ours, theirs) in pairs if ours != theirs), None)
    finding = "The fit's logged values or weights differ" if epoch else "The fit's predictions differ"
    fix = (
        "Look for the clock, os.urandom, the process id, a generator without a seed, or threads. Seed your own "
        "generators from fold.seed, and log no times."
        if name.endswith("again")
        else "The loop keeps state that a checkpoint does not see, as in a library or in a file outside fold.dir. Keep "
        "it in a variable, or use range in place of fold.epochs."
    )
    return Cause(name, "update", "fit", finding, fix, epoch)


def _with_its_trial(request: TrainRequest, emit: Emit) -> tuple[int, TrainRequest]:
    """Look up a trial that only the run folder knows. The user's code stays out of this process."""
    if isinstance(request.trial, int) and 1 <= request.trial <= len(request.config.trials):
        return request.trial, request

    if request.trial == "ensemble":
        pick_trial(request.trial, 0)

    def look_up() -> tuple[list[int], Points]:
        return requested_trials(request, prepare(request.config, request.objects, lambda warning: None, strict=False))

    try:
        (number, *_), points = call_in_fork(look_up, "looks for the run folder")
    except InputError as error:
        raise request.config.located(error) from None
    if request.trial == "best":
        emit(Notice(best_trial_note(number, points[number - 1])))
    return number, replace(request, config=request.config.with_points(points))


def _scenarios(counts: Sequence[int], halfway: int) -> Iterator[tuple[str, list[Segment]]]:
    first, last = counts[0], counts[-1]
    yield f"{counted(first, 'worker')}, again", [Segment(first)]
    for count in counts[1:]:
        yield counted(count, "worker"), [Segment(count)]
    if halfway:
        yield f"{counted(last, 'worker')}, one killed after step {halfway}", [Segment(last, kill_after=halfway)]
    name = f"{counted(first, 'worker')}, stopped after step {halfway}, resumed on {last}"
    yield name, [Segment(first, stop_after=halfway), Segment(last)]


def _idle_workers(reference: ScenarioResult, counts: Sequence[int]) -> Iterator[str]:
    if reference.max_useful_workers == 1 and max(counts) > 1:
        yield (
            "A round has 1 shard, so one worker trains in every scenario. A smaller train.shard_size or a larger "
            "train.batches_per_round would feed more."
        )


class _Scenarios:
    def __init__(self, fork_server: ForkServer, scratch: Path, emit: Emit) -> None:
        self.scenarios: list[Scenario] = []
        self._fork_server, self._scratch, self._emit = fork_server, scratch, emit

    def add(self, name: str, segments: list[Segment], reference: ScenarioResult | None = None) -> ScenarioResult:
        self._emit(Notice(f"Training on {name}."))
        started, result = time.monotonic(), self._run(segments)[0]
        agrees = result.error is None and agree((reference or result).log, result.log)
        seconds, error = round(time.monotonic() - started, 2), str(result.error) if result.error else None
        self.scenarios.append(Scenario(name, agrees, result.log.fingerprint, seconds, error))
        return result

    def add_faster(self, way: Literal["traced", "stacked"], reference: ScenarioResult) -> Cause | None:
        """Compare a way that `train` and `sweep` take by themselves with the eager code, or say why they do not."""
        name, started = f"1 worker, {way}", time.monotonic()
        result = self._run([Segment(1, way=way)])[0]
        if result.obstacle is not None:
            self._emit(Notice(f"Not {way}: {result.obstacle}."))
            return None
        # A stack's rounds pass no engine, so it is judged by all that it leaves.
        log = replace(result.log, calls=reference.log.calls) if way == "stacked" else result.log
        agrees = result.error is None and agree(reference.log, log)
        seconds, error = round(time.monotonic() - started, 2), str(result.error) if result.error else None
        self.scenarios.append(Scenario(name, agrees, log.fingerprint, seconds, error))
        fix = f"Set {EAGER}=1, which trains with the model's own code alone, and report this model as a bug."
        if error is not None:
            return Cause(name, "failure", None, f"Training failed: {error}", fix)
        return None if agrees else Cause(name, "gradient", None, f"The model has other bits when it is {way}", fix)

    def investigate(
        self,
        config: Config,
        name: str,
        segments: tuple[list[Segment], list[Segment]],
        runs: tuple[ScenarioResult, ScenarioResult],
    ) -> Cause | None:
        """Train two scenarios that differ again, under a probe."""
        reference, other = (run.log for run in runs)
        index = first_call(reference, other)
        if runs[1].error is not None and index == len(other.calls):
            fix = "Run train in that way, and fix what it reports."
            return Cause(name, "failure", None, f"Training failed: {runs[1].error}", fix, round=other.rounds or None)
        middle = reference.calls[min(index, len(reference.calls) - 1)].round
        addresses = {at for call in reference.calls if abs(call.round - middle) <= _PROBED_ROUNDS for at in call.shards}
        (a, seen_a), (b, seen_b) = (self._run(each, addresses) for each in segments)
        if cause := find_cause(name, config, a.log, b.log, (seen_a, seen_b)):
            return cause
        cause = find_cause(name, config, reference, other)
        return cause and replace(cause, finding=f"{cause.finding}, but not when both were trained again")

    def _run(self, segments: list[Segment], probed: Collection[Address] = ()) -> tuple[ScenarioResult, ProbeLog]:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        result, probes = run_scenario(self._fork_server, segments, folder, probed), ProbeLog(folder)
        shutil.rmtree(folder, ignore_errors=True)
        return result, probes

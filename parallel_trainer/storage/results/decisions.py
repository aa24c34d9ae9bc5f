"""search.json: what a search has decided so far.

Decisions follow from the folds' scores alone, so a sweep takes none from this file: it decides again, alike.
The file is for whoever sums the run up. A fold is pruned because the file says so, however far it has been trained.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from parallel_trainer.data.folds import FoldId
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.storage.files.atomic import read_json, unreadable, write_json
from parallel_trainer.storage.results.folds import pruned_result, stored_result
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError


@dataclass
class Entry:
    """Trials that differ only in their seed, and so are ranked as one."""

    trials: list[int]
    pruned_at: int | None = None
    score: float | None = None  # at that rung, or else at the end


@dataclass
class SearchRecord:
    """The search over a run's folds or, with `outer`, the one over the folds that are nested in that one."""

    outer: int | None
    fold_count: int
    entries: list[Entry] = field(default_factory=list)
    winner: list[int] = field(default_factory=list)

    @property
    def folds(self) -> list[FoldId]:
        return [FoldId(self.outer, at) if self.outer else FoldId(at) for at in range(1, self.fold_count + 1)]

    def places(self, entries: Iterable[Entry]) -> list[tuple[int, FoldId]]:
        return [(trial, fold) for entry in entries for trial in entry.trials for fold in self.folds]


@dataclass
class Decisions:
    searches: list[SearchRecord]  # the one over the run's folds comes first
    trials: int  # that it will rank
    complete: bool = False

    @property
    def refits(self) -> list[tuple[int, FoldId]]:
        """Each nested search's winner, on the fold that it has not seen."""
        return [(trial, FoldId(search.outer)) for search in self.searches if search.outer for trial in search.winner]

    def results(self, run: RunFolder) -> tuple[list[FoldResult], list[FoldResult]]:
        """Return the folds of the first search, and those that only the nested searches need."""
        main, *nested = (sorted(_results(run, search), key=_place) for search in self.searches)
        finished = {(result.trial, result.fold) for result in main if result.status == "finished"}
        refits = [_stored(run, trial, fold) for trial, fold in self.refits if (trial, fold.number) not in finished]
        return main, sorted([*refits, *(result for results in nested for result in results)], key=_place)

    def write(self, run: RunFolder) -> None:
        """A shorter search does not replace a longer one."""
        with run.locked():
            if self.trials >= searched_trials(run):
                write_json(run.decisions_file, asdict(self))


def searched_trials(run: RunFolder) -> int:
    """Return the size of the longest search that the folder has seen; 0 if the next sweep must write its file anew."""
    with suppress(InputError):
        decisions = read_decisions(run)
        return decisions.trials if decisions else 0
    return 0


def read_decisions(run: RunFolder) -> Decisions | None:
    if not run.decisions_file.exists():
        return None
    content = read_json(run.decisions_file)
    try:
        searches = [SearchRecord(**s | {"entries": [Entry(**e) for e in s["entries"]]}) for s in content["searches"]]
        return Decisions(searches, content["trials"], content["complete"])
    except (LookupError, TypeError) as error:
        raise unreadable(run.decisions_file, error) from None


def _results(run: RunFolder, search: SearchRecord) -> Iterator[FoldResult]:
    for entry in search.entries:
        for trial in entry.trials:
            epochs = run.config(trial).train.epochs
            for fold in search.folds:
                stored = stored_result(run, trial, fold, epochs)
                yield pruned_result(run, trial, fold, entry.pruned_at, stored) if entry.pruned_at else stored


def _stored(run: RunFolder, trial: int, fold: FoldId) -> FoldResult:
    return stored_result(run, trial, fold, run.config(trial).train.epochs)


def _place(result: FoldResult) -> tuple[int, FoldId]:
    return result.trial, FoldId.parse(result.label)

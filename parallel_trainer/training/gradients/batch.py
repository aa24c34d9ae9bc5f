"""The coordinator's side of a batch whose shards need each other: for BatchNorm, or for a loss of the whole batch.

    coordinator: `batch_gradients`                    workers: `Lockstep`
    sends the shards ───────────────────────────────▶ take each to its first exchange
    answers from all the shards' parts ◀──────────────┘
    sends the shards again, with their answers ─────▶ take each to its next exchange, and so on
    has the batch's gradient ◀─────────────────────── the tree, as for any batch

To an engine each turn is a round like any other. No shard waits for another, only for the coordinator, which sees
every request: so shards that disagree cause an error, and never a hang. When a worker is lost, the round begins again.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from parallel_trainer.processes.supervision import SHARD_TRIES
from parallel_trainer.support.errors import LESS_MEMORY, MachineError, TrainingError
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.gradients.whole_batch_loss import BatchLoss, batch_loss
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.model.joined_batch_norm import pooled, total
from parallel_trainer.training.passes.pieces import CannotJoin
from parallel_trainer.training.passes.shard import joins_batch_norm
from parallel_trainer.training.types.exchange import Answer, Request, Turn
from parallel_trainer.training.types.reduction import GradientSum, Moments
from parallel_trainer.training.types.shards import Batch, Round, Shard

Compute = Callable[[Round, Round], list[GradientSum]]
"""As `Engine.gradients`."""

_tickets = itertools.count()


class Disagreement(TrainingError):
    """A batch's shards have reached different exchanges."""


def batch_gradients(
    fold: Fold, flat_model: FlatModel, compute: Compute, round_: Round, upcoming: Round
) -> list[GradientSum]:
    """Return each batch's sum. A round that proves not to be joinable is computed again with its batches whole."""
    try:
        return joined_gradients(fold, flat_model, compute, round_, upcoming)
    except CannotJoin as refusal:
        if fold.config.sequences:
            message = f"A batch cannot be cut into shards, since {refusal}. Set train.shard_size to train.batch_size."
            raise TrainingError(message) from None
    return compute([[whole(batch)] for batch in round_], upcoming)


def whole(batch: Batch) -> Shard:
    return batch[0]._replace(shards_in_batch=1, rows=np.concatenate([shard.rows for shard in batch]))


def joined_gradients(
    fold: Fold, flat_model: FlatModel, compute: Compute, round_: Round, upcoming: Round
) -> list[GradientSum]:
    """Raises `CannotJoin`."""
    if (fold.config.joins_shards or joins_batch_norm(fold, flat_model)) and max(map(len, round_)) > 1:
        tries = (_in_turns(fold, flat_model, compute, round_, upcoming) for _ in range(SHARD_TRIES))
        sums = next(filter(None, tries), None)
        if sums is None:
            raise MachineError(
                f"{SHARD_TRIES} workers in a row were lost in {whole(round_[0])}.\nRun with --debug to compute it in "
                f"one process. If memory ran out, use fewer --threads. {LESS_MEMORY}"
            )
    else:
        sums = compute(round_, upcoming)
    for found in sums:
        if None in found.buffers.values():
            name = next(name for name, value in found.buffers.items() if value is None)
            raise CannotJoin(f"the update of the buffer {name} depends on the rows")
    return sums


def _in_turns(
    fold: Fold, flat_model: FlatModel, compute: Compute, round_: Round, upcoming: Round
) -> list[GradientSum] | None:
    """Return None if a worker was lost, and with it the shards that waited there."""
    ticket, meetings = next(_tickets), [Meeting(fold, flat_model, batch) for batch in round_]
    answers: list[Sequence[Answer | None]] = [[None] * len(batch) for batch in round_]
    finished: dict[int, GradientSum] = {}
    for number in itertools.count():
        # Finished batches are sent too, so that the other shards stay with their workers.
        turn = [
            [shard.in_turn(Turn(ticket, number, answer)) for shard, answer in zip(batch, own, strict=True)]
            for batch, own in zip(round_, answers, strict=True)
        ]
        for at, found in enumerate(compute(turn, [] if number else upcoming)):
            if any(request.kind == "lost" for request in found.requests):
                return None
            if found.requests:
                answers[at] = meetings[at].answers(found.requests)
            elif at not in finished:
                finished[at], answers[at] = meetings[at].added_to(found), [None] * len(round_[at])
        if len(finished) == len(round_):
            break
    return [finished[at] for at in range(len(round_))]


class Meeting:
    """Answers the requests of one batch's shards, and keeps what they come to."""

    def __init__(self, fold: Fold, flat_model: FlatModel, batch: Batch) -> None:
        self._fold, self._flat_model, self._batch = fold, flat_model, batch
        self.moments: list[Moments] = []
        self._loss: BatchLoss | None = None

    def answers(self, requests: Sequence[Request]) -> list[Answer]:
        """`requests` are in shard order."""
        kind, call = requests[0][:2]
        if len(requests) < len(self._batch) or any(request[:2] != (kind, call) for request in requests):
            raise self._disagreement(requests)
        if kind == "loss":
            self._loss = batch_loss(self._fold, self._flat_model, whole(self._batch), requests)
            return self._loss.answers
        owns = [request.own for request in requests]
        if kind == "terms":
            are_alike = all(own == owns[0] for own in owns)
            return [[] if are_alike else sorted({group for own in owns for group in own})] * len(requests)
        parts = np.array([request.values[0] for request in requests])
        with np.errstate(all="ignore"):  # a loss that is not finite is reported when the batch ends
            if kind == "moments":
                answer = pooled(owns, parts)
                if call is not None and call.is_tracked and sum(owns) > 1:
                    self._note(call.layer, sum(owns), answer, parts.dtype)
            else:
                answer = total(parts) / (-max(1, sum(owns)) if kind == "gradient sums" else 1)
            return [[answer.astype(parts.dtype)]] * len(requests)

    def added_to(self, found: GradientSum) -> GradientSum:
        found.moments += self.moments
        return found if self._loss is None else self._loss.added_to(found)

    def _note(self, layer: int, count: int, moments: np.ndarray, dtype: np.dtype) -> None:
        unbiased = np.array([moments[..., 0, :], moments[..., 1, :] * (count / (count - 1))], dtype)
        self.moments.append(Moments(layer, len(self.moments), count, unbiased.tobytes()))

    def _disagreement(self, requests: Sequence[Request]) -> Disagreement:
        names = self._flat_model.batch_norms.names
        places = [
            "the loss" if call is None else f'"{names[call.layer]}"' + ("" if kind == "moments" else " going backward")
            for kind, call, *_ in requests
        ]
        first, second = [*dict.fromkeys(places), "the end"][:2]
        return Disagreement(
            f"The shards of a batch reach different BatchNorm layers: one is at {first} while another is at {second}.\n"
            f"That was in {whole(self._batch)}. Set train.shard_size to train.batch_size, so that batches are not cut, "
            "or call the same layers for every shard."
        )

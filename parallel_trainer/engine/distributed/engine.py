"""A round on several machines.

    rank 0 (trains the fold)                       rank k (serves shards)
    ────────────────────────                       ──────────────────────
    sends a run of shards ───────────────────────▶
    spreads the weights, and buffers that changed ▶ passes its slice on to the other ranks
    computes its own run                           computes its run, adds siblings in the tree
    adds the losses and moments ◀───────────────── says what its nodes hold
    says which vectors make up each sum ─────────▶
    adds a slice of each sum ◀── slices of nodes ─▶ adds a slice of each sum
    takes the step ◀────────────────────────────── sends that slice

Of two ranks, the second sends its nodes whole along with its reply, which is no more bytes and fewer messages.
Rank 0 computes while its weights are on their way, and the replies can arrive meanwhile.
Only rank 0 has an optimizer or writes a file. The others keep nothing from one round to the next.
"""

import functools
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch

from parallel_trainer.engine import messages
from parallel_trainer.engine.cuda.failures import explain_gpu_error
from parallel_trainer.engine.devices import build_flat_model
from parallel_trainer.engine.distributed import collectives
from parallel_trainer.engine.distributed.transport import Ranks, Transfers
from parallel_trainer.engine.inline import Host, share
from parallel_trainer.engine.placement import Placement
from parallel_trainer.optim.layout import Layout
from parallel_trainer.support.errors import TrainerError, picklable_error
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.gradients.runner import ShardRunner
from parallel_trainer.training.model.flat_model import FlatModel, private_memory
from parallel_trainer.training.types.reduction import Gradient, GradientSum, TermGroup, Vectors, add_siblings, add_sums
from parallel_trainer.training.types.shards import Clock, Round, Scored, Shard, Subset


class _Work(NamedTuple):
    shards: list[messages.Packed]
    upcoming: list[messages.Packed]
    begins: bool  # the round, whose later turns need nothing published
    with_buffers: bool
    with_frozen: bool


class _Sums(NamedTuple):
    sums: list[collectives.Sum]


class _Node(NamedTuple):
    batch: int
    vectors: dict[TermGroup, tuple[int, int]]  # each group's vector on its rank, and its mask
    rest: GradientSum  # without gradients


class _RankWorker:
    """What every rank does with its run of shards."""

    def __init__(self, fold: Fold, flat_model: FlatModel, ranks: Ranks, clock: Clock) -> None:
        self.vectors = Vectors(flat_model.layout, lambda number: torch.zeros_like(flat_model.weights))
        self.runner = ShardRunner(fold, flat_model, self.vectors, lambda shard: None, clock)
        self._flat_model = flat_model
        self._ranks = ranks
        self._highest = 0

    def published(self, work: _Work) -> list[torch.Tensor]:
        own = self._flat_model
        if not work.begins:
            return []
        weights = own.all_weights if work.with_frozen else own.weights
        return [weights, own.buffers.memory] if work.with_buffers else [weights]

    def whole_nodes(self, reply: Any, peer: int) -> Transfers:
        """Return the gradients that go with a reply between two ranks. On rank 0, the nodes get vectors of its own."""
        transfers = []
        for node in reply if self._ranks.count == 2 and isinstance(reply, list) else ():
            for group, (number, mask) in node.vectors.items() if isinstance(node, _Node) else ():
                vector = self.vectors.take() if peer else self.vectors[number]
                node.vectors[group] = vector.number, mask
                transfers.append((peer, vector.flat[_covering_slice(self._flat_model.layout, mask)]))
        return transfers

    def compute(self, work: _Work) -> list[Any] | TrainerError:
        """An error is returned, not raised: the round must end on every rank before rank 0 acts on it."""
        shards = messages.unpack_shards(work.shards)
        if not shards and not work.begins:
            return []
        try:
            if shards and shards[0].subset != Subset.TRAINING:
                return self.runner.evaluate(shards)
            return list(itertools.starmap(self._node, self.runner.sums(shards, messages.unpack_shards(work.upcoming))))
        except Exception as error:
            return picklable_error(explain_gpu_error(error))

    def add_up(self, sums: list[collectives.Sum], results: Sequence[torch.Tensor] = ()) -> None:
        own = [self.vectors[number].flat for number in range(self._highest + 1)]
        collectives.add_up(self._ranks, sums, own, results)

    def _node(self, batch: int, node: GradientSum) -> _Node:
        layout, gradients = self._flat_model.layout, node.gradients
        for vector, mask in gradients.values():
            self._highest = max(self._highest, vector.number)
            for span in layout.spans((1 << len(layout.names)) - 1 & ~mask):
                vector.flat[span] = -0.0  # adding it changes nothing, not even +0.0 or -0.0
        node.gradients = {}
        return _Node(batch, {group: (vector.number, mask) for group, (vector, mask) in gradients.items()}, node)


class DistributedEngine:
    """Rank 0's side."""

    def __init__(self, fold: Fold, host: Host, ranks: Ranks) -> None:
        self.clock = Clock()
        self.flat_model = build_flat_model(fold, ranks.device, private_memory)
        self._host, self._ranks = host, ranks
        self._reads_ahead = fold.trial.source.slow
        self._part = _RankWorker(fold, self.flat_model, ranks, self.clock)
        self._sent_buffers: bytes | None = None
        self._add = functools.partial(add_sums, layout=self.flat_model.layout)
        # Rounds that stay here are interrupted before the other ranks give up waiting.
        rest_seconds = fold.config.workers.timeout_seconds / 4
        self._placement = Placement(self.clock, host, is_timed=not ranks.device, most_rest_seconds=rest_seconds)
        ranks.send_objects(dict.fromkeys(ranks.others, messages.WorkerInit.of(fold, self.flat_model)))
        self._their_frozen = set(_raise_first(ranks.recv_objects(ranks.others)))  # digests

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._part.runner.close()

    def gradients(self, round_: Round, upcoming: Round) -> list[GradientSum]:
        if (used := self._placement.workers(self._ranks.count, round_)) == 1:
            self._host.check()
            return self._part.runner.gradients(round_, upcoming)
        coming = [shard for batch in upcoming for shard in batch] if self._reads_ahead else []
        nodes: dict[int, list[tuple[int, _Node]]] = {batch[0].batch: [] for batch in round_}
        for rank, results in enumerate(self._compute([shard for batch in round_ for shard in batch], coming, used)):
            for node in results:
                nodes[node.batch].append((rank, node))
        if self._ranks.count == 2:
            return [self._add_here(nodes[batch[0].batch], len(batch)) for batch in round_]
        started, sums, batches = time.perf_counter(), [], []
        for batch in round_:
            gradients, held = {}, nodes[batch[0].batch]
            for group in dict.fromkeys(group for _, node in held for group in node.vectors):
                gradients[group], total = self._plan(held, group, len(batch))
                sums.append(total)
            batches.append(add_siblings([node.rest for _, node in held], len(batch), self._add)[0])
            batches[-1].gradients = gradients
        if sums:
            self._ranks.send_objects(dict.fromkeys(self._ranks.others, _Sums(sums)))
            self._part.add_up(sums, [one.vector.flat for batch in batches for one in batch.gradients.values()])
        self.clock.waiting += time.perf_counter() - started
        return batches

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        return [scored for results in self._compute(shards, [], self._ranks.count) for scored in results]

    def _compute(self, shards: Sequence[Shard], upcoming: Sequence[Shard], used: int) -> list[list[Any]]:
        self._host.check()
        ranks, begins = self._ranks, shards[0].begins
        buffers = self.flat_model.buffers.memory.numpy().tobytes() if begins else self._sent_buffers
        with_buffers, self._sent_buffers = buffers != self._sent_buffers, buffers
        frozen = {self.flat_model.frozen.digest}  # another only after a warm start
        with_frozen, self._their_frozen = frozen != self._their_frozen, frozen

        def work(rank: int) -> _Work:
            now, next_ = (messages.pack_shards(share(run, rank, used)) for run in (shards, upcoming))
            return _Work(now, next_, begins, with_buffers, with_frozen)

        own = work(0)
        published = collectives.scattered(ranks, self._part.published(own))
        sent = ranks.start_sending({rank: work(rank) for rank in ranks.others}, published)
        received = ranks.start_receiving(ranks.others)
        mine, started = self._part.compute(own), time.perf_counter()
        sent()
        replies = [mine, *received()]
        ranks.batch_p2p((), self._part.whole_nodes(replies[1], peer=1))
        self.clock.waiting += time.perf_counter() - started
        return _raise_first(replies)

    def _add_here(self, held: list[tuple[int, _Node]], leaves: int) -> GradientSum:
        for _, node in held:
            node.rest.gradients = {
                group: Gradient(self._part.vectors[at], mask) for group, (at, mask) in node.vectors.items()
            }
        return add_siblings([node.rest for _, node in held], leaves, self._add)[0]

    def _plan(self, held: list[tuple[int, _Node]], group: TermGroup, leaves: int) -> tuple[Gradient, collectives.Sum]:
        """Return where a group's sum will be, and what it is made of."""
        nodes, mask = [], 0
        for rank, node in held:
            number, node_mask = node.vectors.get(group, (None, 0))
            nodes.append((node.rest.start, node.rest.stop, rank, number))
            mask |= node_mask
        covering = _covering_slice(self.flat_model.layout, mask)
        rank, number = next((rank, number) for _, _, rank, number in nodes if number is not None)
        vector = self._part.vectors.take() if rank else self._part.vectors[number]
        return Gradient(vector, mask), collectives.Sum(leaves, covering.start, covering.stop, nodes)


def serve(ranks: Ranks, trials: Mapping[int, Trial]) -> Any:
    """Do as rank 0 says, fold after fold. Return its first message that is not about a fold."""
    part = None
    while True:
        (message,) = ranks.recv_objects([0])
        if isinstance(message, messages.WorkerInit):
            if part:
                part.runner.close()
            part, answer = _open(message, ranks, trials)
            ranks.send_objects({0: answer})
        elif part and isinstance(message, _Work):
            collectives.gather(ranks, part.published(message))
            reply = part.compute(message)
            ranks.send_objects({0: reply}, part.whole_nodes(reply, peer=0))
        elif part and isinstance(message, _Sums):
            part.add_up(message.sums)
        else:
            return message


def _open(
    init: messages.WorkerInit, ranks: Ranks, trials: Mapping[int, Trial]
) -> tuple[_RankWorker | None, str | TrainerError]:
    """Return the digest of this rank's frozen weights too, or else the error."""
    try:
        fold = init.rebuild(trials)
        flat_model = build_flat_model(fold, ranks.device, lambda nbytes: private_memory(init.check_size(nbytes)))
        return _RankWorker(fold, flat_model, ranks, Clock()), flat_model.frozen.digest
    except Exception as error:
        return None, picklable_error(explain_gpu_error(error))


def _covering_slice(layout: Layout, mask: int) -> slice:
    """Return the least slice that covers the parameters with a gradient. A frozen backbone lies outside it."""
    spans = layout.spans(mask)
    return slice(spans[0].start, spans[-1].stop) if spans else slice(0, 0)


def _raise_first(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, TrainerError):
            raise reply
    return replies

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
Only rank 0 has an optimizer or writes a file. The others keep nothing from one round to the next.
"""

import functools
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch

from parallel_trainer.engine import exchange, wire
from parallel_trainer.engine.devices import build_network, explained
from parallel_trainer.engine.host import Host
from parallel_trainer.engine.inline import run_sums, share
from parallel_trainer.engine.ranks import Ranks, Transfers
from parallel_trainer.errors import TrainerError, portable
from parallel_trainer.optim.layout import Layout
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.network import Network, private_memory
from parallel_trainer.training.partial import Gradient, Lane, Partial, Vectors, add_partials
from parallel_trainer.training.shard import Computer
from parallel_trainer.training.tree import add_siblings
from parallel_trainer.training.trial import Trial
from parallel_trainer.training.work import Clock, Round, Scored, Shard, Subset


class _Order(NamedTuple):
    shards: list[wire.Packed]
    upcoming: list[wire.Packed]
    with_buffers: bool


class _Sums(NamedTuple):
    sums: list[exchange.Sum]


class _Node(NamedTuple):
    batch: int
    vectors: dict[Lane, tuple[int, int]]  # each lane's vector on its rank, and its mask
    rest: Partial  # without gradients


class _Part:
    """What every rank does with its run of shards."""

    def __init__(self, fold: Fold, network: Network, ranks: Ranks, clock: Clock) -> None:
        self.vectors = Vectors(network.layout, lambda number: torch.zeros_like(network.weights))
        self.computer = Computer(fold, network, self.vectors, lambda shard: None, clock)
        self._network = network
        self._ranks = ranks
        self._highest = 0

    def published(self, order: _Order) -> list[torch.Tensor]:
        return [self._network.weights, *[self._network.buffers.memory] * order.with_buffers]

    def whole_nodes(self, reply: Any, peer: int) -> Transfers:
        """Return the gradients that go with a reply between two ranks. On rank 0, the nodes get vectors of its own."""
        transfers = []
        for node in reply if self._ranks.count == 2 and isinstance(reply, list) else ():
            for lane, (number, mask) in node.vectors.items() if isinstance(node, _Node) else ():
                vector = self.vectors.take() if peer else self.vectors[number]
                node.vectors[lane] = vector.number, mask
                transfers.append((peer, vector.flat[_hull(self._network.layout, mask)]))
        return transfers

    def compute(self, order: _Order) -> list[Any] | TrainerError:
        """An error is returned, not raised: the round must end on every rank before rank 0 acts on it."""
        shards = wire.unpack_shards(order.shards)
        self.vectors.give_back_all()
        try:
            if shards and shards[0].subset != Subset.TRAINING:
                return list(map(self.computer.evaluate, shards))
            self.computer.reader.expect(itertools.chain(shards, wire.unpack_shards(order.upcoming)))
            return list(itertools.starmap(self._node, run_sums(self.computer, shards)))
        except Exception as error:
            return portable(explained(error))

    def add_up(self, sums: list[exchange.Sum], results: Sequence[torch.Tensor] = ()) -> None:
        own = [self.vectors[number].flat for number in range(self._highest + 1)]
        exchange.add_up(self._ranks, sums, own, results)

    def _node(self, batch: int, partial: Partial) -> _Node:
        layout, gradients = self._network.layout, partial.gradients
        for vector, mask in gradients.values():
            self._highest = max(self._highest, vector.number)
            for span in layout.spans((1 << len(layout.names)) - 1 & ~mask):
                vector.flat[span] = -0.0  # adding it changes no bit, not even those of +0.0 and -0.0
        partial.gradients = {}
        return _Node(batch, {lane: (vector.number, mask) for lane, (vector, mask) in gradients.items()}, partial)


class DistributedEngine:
    """Rank 0's side."""

    def __init__(self, fold: Fold, host: Host, ranks: Ranks) -> None:
        self.clock = Clock()
        self.network = build_network(fold, ranks.device, private_memory)
        self._host, self._ranks = host, ranks
        self._reads_ahead = fold.trial.source.slow
        self._part = _Part(fold, self.network, ranks, self.clock)
        self._sent_buffers: bytes | None = None
        self._add = functools.partial(add_partials, layout=self.network.layout)
        ranks.tell(dict.fromkeys(ranks.others, wire.Opening.of(fold, self.network)))
        _raise_first(ranks.hear(ranks.others))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._part.computer.reader.close()

    def gradients(self, round_: Round, upcoming: Round) -> list[Partial]:
        coming = [shard for batch in upcoming for shard in batch] if self._reads_ahead else []
        nodes: dict[int, list[tuple[int, _Node]]] = {batch[0].batch: [] for batch in round_}
        for rank, results in enumerate(self._compute([shard for batch in round_ for shard in batch], coming)):
            for node in results:
                nodes[node.batch].append((rank, node))
        if self._ranks.count == 2:
            return [self._add_here(nodes[batch[0].batch], len(batch)) for batch in round_]
        started, sums, batches = time.perf_counter(), [], []
        for batch in round_:
            gradients, held = {}, nodes[batch[0].batch]
            for lane in dict.fromkeys(lane for _, node in held for lane in node.vectors):
                gradients[lane], total = self._plan(held, lane, len(batch))
                sums.append(total)
            batches.append(add_siblings([node.rest for _, node in held], len(batch), self._add)[0])
            batches[-1].gradients = gradients
        self._ranks.tell(dict.fromkeys(self._ranks.others, _Sums(sums)))
        self._part.add_up(sums, [gradient.vector.flat for batch in batches for gradient in batch.gradients.values()])
        self.clock.waiting += time.perf_counter() - started
        return batches

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        return [scored for results in self._compute(shards, []) for scored in results]

    def _compute(self, shards: Sequence[Shard], upcoming: Sequence[Shard]) -> list[list[Any]]:
        self._host.check()
        ranks, buffers = self._ranks, self.network.buffers.memory.numpy().tobytes()
        with_buffers, self._sent_buffers = buffers != self._sent_buffers, buffers

        def order(rank: int) -> _Order:
            now, next_ = (wire.pack_shards(share(run, rank, ranks.count)) for run in (shards, upcoming))
            return _Order(now, next_, with_buffers)

        own = order(0)
        ranks.tell({rank: order(rank) for rank in ranks.others}, exchange.scattered(ranks, self._part.published(own)))
        mine, started = self._part.compute(own), time.perf_counter()
        replies = [mine, *ranks.hear(ranks.others)]
        ranks.move((), self._part.whole_nodes(replies[1], peer=1))
        self.clock.waiting += time.perf_counter() - started
        return _raise_first(replies)

    def _add_here(self, held: list[tuple[int, _Node]], leaves: int) -> Partial:
        for _, node in held:
            node.rest.gradients = {
                lane: Gradient(self._part.vectors[at], mask) for lane, (at, mask) in node.vectors.items()
            }
        return add_siblings([node.rest for _, node in held], leaves, self._add)[0]

    def _plan(self, held: list[tuple[int, _Node]], lane: Lane, leaves: int) -> tuple[Gradient, exchange.Sum]:
        """Return where a lane's sum will be, and what it is made of."""
        nodes, mask = [], 0
        for rank, node in held:
            number, node_mask = node.vectors.get(lane, (None, 0))
            nodes.append((node.rest.start, node.rest.stop, rank, number))
            mask |= node_mask
        hull = _hull(self.network.layout, mask)
        rank, number = next((rank, number) for _, _, rank, number in nodes if number is not None)
        vector = self._part.vectors.take() if rank else self._part.vectors[number]
        return Gradient(vector, mask), exchange.Sum(leaves, hull.start, hull.stop, nodes)


def serve(ranks: Ranks, trials: Mapping[int, Trial]) -> Any:
    """Do as rank 0 says, fold after fold. Return its first message that is not about a fold."""
    part = None
    while True:
        (message,) = ranks.hear([0])
        if isinstance(message, wire.Opening):
            part, error = _open(message, ranks, trials)
            ranks.tell({0: error})
        elif part and isinstance(message, _Order):
            exchange.gather(ranks, part.published(message))
            reply = part.compute(message)
            ranks.tell({0: reply}, part.whole_nodes(reply, peer=0))
        elif part and isinstance(message, _Sums):
            part.add_up(message.sums)
        else:
            return message


def _open(opening: wire.Opening, ranks: Ranks, trials: Mapping[int, Trial]) -> tuple[_Part | None, TrainerError | None]:
    try:
        fold = opening.rebuild(trials)
        network = build_network(fold, ranks.device, lambda nbytes: private_memory(opening.check_size(nbytes)))
        return _Part(fold, network, ranks, Clock()), None
    except Exception as error:
        return None, portable(explained(error))


def _hull(layout: Layout, mask: int) -> slice:
    """Return the least slice that covers the parameters with a gradient. A frozen backbone lies outside it."""
    spans = layout.spans(mask)
    return slice(spans[0].start, spans[-1].stop) if spans else slice(0, 0)


def _raise_first(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, TrainerError):
            raise reply
    return replies

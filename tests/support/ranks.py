"""Forks the ranks of a command, with the variables that torchrun would set."""

import os
import socket

import torch.distributed

from parallel_trainer.training.passes.shard import ShardPasses
from parallel_trainer.training.types.shards import Subset
from tests.support.rehearsals import rehearsing

_kept = []


def on_ranks(lab, count, *more, hooks=None, command="train", one_machine=True, **options):
    """Run a command on `count` ranks, and return how each ended. Ranks that play machines can share a GPU."""
    listener = socket.create_server(("127.0.0.1", 0))
    port, arguments = listener.getsockname()[1], lab.arguments(command, *more, **options)

    def start(rank):
        def hook():
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
            if not one_machine:
                place |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": rank, "NCCL_IB_DISABLE": 1}
            address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            address |= {"NCCL_SOCKET_IFNAME": "lo", "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
            os.environ.update({name: str(value) for name, value in (place | address).items()})
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            if rank == 0:
                options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
                _kept.append(torch.distributed.TCPStore("127.0.0.1", port, is_master=True, **options))
            if own := (hooks or {}).get(rank):
                own()

        return lab.start(*arguments, hook=hook)

    with listener:
        started = list(map(start, range(count)))
    return [running.wait() for running in started]


def agreed(ranks, status=0):
    """Return rank 0's ending, having checked that the others ended alike and printed nothing."""
    assert [rank.status for rank in ranks] == [status] * len(ranks), "\n".join(rank.stderr for rank in ranks)
    assert not any(rank.stdout for rank in ranks[1:])
    return ranks[0]


def in_shard(count, number):
    """Return a hook that signals its own rank as it begins its `count`th training shard."""

    def hook():
        read, seen = ShardPasses._read, []

        def counting(runner, shard, seed):
            seen.extend([shard] * (shard.subset == Subset.TRAINING and not rehearsing.is_set()))
            if len(seen) == count:
                os.kill(os.getpid(), number)
            return read(runner, shard, seed)

        ShardPasses._read = counting

    return hook

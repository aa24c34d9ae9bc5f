"""Forks the ranks of a command, with the variables that torchrun would set."""

import os
import socket

import torch.distributed

from parallel_trainer.training.shard.runner import ShardRunner

_kept = []


def on_ranks(lab, count, *more, hooks=None, command="train", **options):
    """Run a command on `count` ranks, and return how each ended."""
    listener = socket.create_server(("127.0.0.1", 0))
    port, arguments = listener.getsockname()[1], lab.arguments(command, *more, **options)

    def start(rank):
        def hook():
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
            address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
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
        train, seen = ShardRunner._train, []

        def counting(runner, shard):
            seen.append(shard)
            if len(seen) == count:
                os.kill(os.getpid(), number)
            return train(runner, shard)

        ShardRunner._train = counting

    return hook

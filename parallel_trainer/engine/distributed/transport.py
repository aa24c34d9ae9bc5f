"""The processes that torchrun starts, and the bytes that pass between them. Nothing here adds anything."""

import datetime
import functools
import os
import pickle
import signal
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from parallel_trainer.engine.cuda.determinism import use_deterministic_gpu
from parallel_trainer.support.errors import Stopped, TrainingError
from parallel_trainer.support.text import listing

Transfers = Iterable[tuple[int, Tensor]]
"""Tensors, each with the rank that it goes to or comes from. Between two ranks, they are matched in order."""

_FRAME_BYTES = 4096  # a message's first piece, whose size the receiver must know
_HEADER_BYTES = 8
_START_SECONDS = 1800  # for ranks to appear, and to load their data
_SPIN_SECONDS = _POLL_SECONDS = 0.02
_ABORT_AND_GO_ON = "2"


class RankLost(Stopped):
    """It counts as a stop, so that rank 0 saves the fold first."""

    def __init__(self, cause: str) -> None:
        super().__init__(signal.SIGTERM)
        self.args, self.exit_status = (cause,), 1

    def __str__(self) -> str:
        return (
            f"A rank was lost, or was silent for longer than workers.timeout_seconds ({self.args[0]}).\n"
            "Start the same command again, on any number of ranks, to continue."
        )


class Ranks:
    """Messages and CPU tensors go by gloo, and tensors on GPUs by NCCL."""

    def __init__(self) -> None:
        timeout = datetime.timedelta(seconds=_START_SECONDS)
        try:
            store, rank, count = next(dist.rendezvous("env://", timeout=timeout))
            store = _own_part_of(dist.PrefixStore("parallel-trainer", store), rank, count)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timeout)
        except (RuntimeError, ValueError) as error:
            raise TrainingError(
                f"Rank {os.environ['RANK']} cannot reach the others: {error}\nCheck torchrun's address and port, "
                "and name the network interface in GLOO_SOCKET_IFNAME."
            ) from None
        self.rank, self.count = rank, count
        self.others = [other for other in range(count) if other != rank]
        self.device: str | None = None
        self.timeout_seconds: float = _START_SECONDS
        self._gloo: Any = dist.group.WORLD
        self._nccl: Any = None

    def use_gpu(self, device: str) -> None:
        """Every rank must call this, or none."""
        self.device = device
        if torch.device(device).type == "cuda":
            use_deterministic_gpu(torch.device(device))
            # torchrun's choice would end the process when a rank is lost, before rank 0 has saved.
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = _ABORT_AND_GO_ON
            os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "250")  # or the end waits a minute for a dump
            self._nccl = dist.new_group(backend="nccl", timeout=datetime.timedelta(seconds=self.timeout_seconds))
            # A group's first operation must be one of all its ranks.
            dist.all_reduce(torch.zeros(1, device=device), group=self._nccl)

    def close(self) -> None:
        self._gloo = self._nccl = None
        dist.destroy_process_group()

    def send_objects(self, messages: Mapping[int, Any], then: Transfers = ()) -> None:
        """Send each rank its message and `then`, with no wait between them, these tensors."""
        self.start_sending(messages, then)()

    def start_sending(self, messages: Mapping[int, Any], then: Transfers) -> Callable[[], None]:
        """As `send_objects`. Returns the function that waits for the end."""
        sends = []
        for rank, message in messages.items():
            payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            content = (len(payload).to_bytes(_HEADER_BYTES, "little") + payload).ljust(_FRAME_BYTES, b"\0")
            whole = torch.frombuffer(bytearray(content), dtype=torch.uint8)
            pieces = [whole] if len(content) == _FRAME_BYTES else [whole[:_FRAME_BYTES], whole[_FRAME_BYTES:]]
            sends += [(rank, piece) for piece in pieces]
        return self._start([*sends, *then], ())

    def recv_objects(self, ranks: Sequence[int]) -> list[Any]:
        """Return the next message of each of these ranks."""
        return self.start_receiving(ranks)()

    def start_receiving(self, ranks: Sequence[int]) -> Callable[[], list[Any]]:
        """Let the next message of each of these ranks arrive. Returns the function that waits for them."""
        frames = [np.empty(_FRAME_BYTES, np.uint8) for _ in ranks]
        wait = self._start((), zip(ranks, map(torch.from_numpy, frames), strict=True))
        return functools.partial(self._receive_rest, ranks, frames, wait)

    def _receive_rest(self, ranks: Sequence[int], frames: list[np.ndarray], wait: Callable[[], None]) -> list[Any]:
        wait()
        sizes = [_HEADER_BYTES + int.from_bytes(frame[:_HEADER_BYTES].tobytes(), "little") for frame in frames]
        rests = [np.empty(max(size - _FRAME_BYTES, 0), np.uint8) for size in sizes]
        if max(sizes, default=0) > _FRAME_BYTES:
            self.batch_p2p((), zip(ranks, map(torch.from_numpy, rests), strict=True))
        return [pickle.loads(b"".join([a[_HEADER_BYTES:].data, b.data])) for a, b in zip(frames, rests, strict=True)]

    def batch_p2p(self, sends: Transfers, receipts: Transfers) -> None:
        """Make all these transfers at once, and wait for them. Empty tensors are left out, at both ends."""
        self._start(sends, receipts)()

    def _start(self, sends: Transfers, receipts: Transfers) -> Callable[[], None]:
        """Transfers between GPUs are waited for at once."""
        works, on_gpus, gloo = [], [], self._gloo
        with _raising_rank_lost(self._nccl):
            # Gloo is called directly: the checks in dist.isend take longer than a small transfer.
            for function, direct, transfers in ((dist.irecv, gloo.recv, receipts), (dist.isend, gloo.send, sends)):
                for rank, tensor in transfers:
                    if tensor.numel() and tensor.is_cuda:
                        on_gpus.append(dist.P2POp(function, tensor, rank, self._nccl))
                    elif tensor.numel():
                        works.append(direct([tensor], rank, 0))
            if on_gpus:
                self._wait(works + _started_on_gpus(on_gpus))
        return functools.partial(self._wait, [] if on_gpus else works)

    def _wait(self, works: list[Any]) -> None:
        with _raising_rank_lost(self._nccl):
            for work in works:
                work.wait(datetime.timedelta(seconds=self.timeout_seconds))


def _own_part_of(store: dist.Store, rank: int, count: int) -> dist.Store:
    """Agree on a prefix that no earlier attempt has used.

    torchrun's store outlives a restart and a call of the Python API, and its agents do not count restarts alike. So
    each rank asks under a new name, and rank 0 answers the newest name of each until all have taken its prefix.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"name of {rank}", name)
        name = store.get(f"answer to {name}").decode()
        store.set(f"{name}/taken by {rank}", "yes")
        return dist.PrefixStore(name, store)
    missing, deadline = list(range(1, count)), time.monotonic() + _START_SECONDS
    while missing := [other for other in missing if not store.check([f"{name}/taken by {other}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the ranks {listing(missing)} have not started")
        for other in missing:
            if store.check([f"name of {other}"]):
                store.set(f"answer to {store.get(f'name of {other}').decode()}", name)
        time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(name, store)


def _started_on_gpus(transfers: list[dist.P2POp]) -> list[Any]:
    """NCCL's wait sleeps for a millisecond at a time, which is longer than most transfers take. So spin first."""
    works, deadline = dist.batch_isend_irecv(transfers), time.perf_counter() + _SPIN_SECONDS
    while not all(work.is_completed() for work in works) and time.perf_counter() < deadline:
        pass
    return works


@contextmanager
def _raising_rank_lost(nccl: Any) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if nccl is not None:
            nccl.abort()  # a kernel that waits for the lost rank would hold up the checkpoint, and the exit
        # Gloo puts its own file and line first, and advice last.
        raise RankLost(str(error).split("] ", 1)[-1].split(". ")[0].strip()) from None

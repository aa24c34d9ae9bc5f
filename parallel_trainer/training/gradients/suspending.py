"""Suspends eager code at an exchange, however deep in the user's `forward` or in autograd it is.

Each such shard has a thread, and only one thread of the process runs at a time. What the shards would otherwise share
is put aside while one waits: the global generators, the buffers, the gradients so far, and what was logged.
"""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from parallel_trainer import exact
from parallel_trainer.support import private_api
from parallel_trainer.training.model.batch_norm import ShardNorms
from parallel_trainer.training.model.lightning_trainer import trainer_of
from parallel_trainer.training.passes.shard import ShardPasses, use_threads
from parallel_trainer.training.types.exchange import Answer, Exchange, Request, Steps

_Result = TypeVar("_Result")

_STATISTICS = "running_mean", "running_var", "num_batches_tracked"  # which no shard writes to


class _Abandoned(BaseException):
    """Unwinds a shard that will get no answer. It passes through the user's `except Exception`."""


class _End(NamedTuple):
    result: Any = None
    error: BaseException | None = None


class _Thread:
    def __init__(self) -> None:
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._outbox: SimpleQueue[Request | _End] = SimpleQueue()
        self.is_idle = True
        threading.Thread(target=self._serve, name="shard", daemon=True).start()

    def run(self, function: Callable[[Exchange], _Result]) -> Steps[_Result]:
        self.is_idle, message = False, self._hand_over(function)
        while isinstance(message, Request):
            try:
                answer = yield message
            except GeneratorExit:
                while isinstance(self._hand_over(None), Request):
                    pass
                self.is_idle = True
                raise
            message = self._hand_over(answer)
        self.is_idle = True
        if message.error is not None:
            raise message.error
        result: _Result = message.result
        return result

    def end(self) -> None:
        self._inbox.put(None)

    def _hand_over(self, message: Any) -> Request | _End:
        self._inbox.put(message)
        return self._outbox.get()

    def _serve(self) -> None:
        while function := self._inbox.get():
            try:
                self._outbox.put(_End(function(self._wait)))
            except BaseException as error:
                self._outbox.put(_End(error=error))
            del function

    def _wait(self, request: Request) -> Answer:
        self._outbox.put(request)
        answer: Answer | None = self._inbox.get()
        if answer is None:
            raise _Abandoned
        return answer


class Suspender:
    def __init__(self, passes: ShardPasses) -> None:
        self._passes, self._flat_model = passes, passes.flat_model
        norms, names = set(self._flat_model.batch_norms.layers), self._flat_model.buffers.attributes
        self._has_other_buffers = any(layer not in norms or name not in _STATISTICS for layer, name in names)
        self._threads: list[_Thread] = []
        self._spare_generators: list[Any] = []
        self.graph_bytes_per_row: float | None = None
        """What a waiting shard holds for its backward pass, as the first one of a whole-batch loss has shown."""

    def run(self, function: Callable[[Exchange], _Result], rows: int) -> Steps[_Result]:
        """`function` computes a shard of so many rows, and is given the means to exchange."""
        modes = private_api.function_modes()

        def on_its_thread(wait: Exchange) -> _Result:
            def exchange(request: Request) -> Answer:
                self._note_graph(sizes, rows)
                with self._put_aside():
                    return wait(request)

            with ExitStack() as stack:
                self._set_up_thread(stack, modes)
                sizes = self._measure_graph(stack)
                return function(exchange)

        thread = next((one for one in self._threads if one.is_idle), None)
        if thread is None:
            self._threads.append(thread := _Thread())
        return thread.run(on_its_thread)

    def close(self) -> None:
        while self._threads:
            self._threads.pop().end()

    def _set_up_thread(self, stack: ExitStack, modes: list[Any]) -> None:
        """Torch keeps all of this for each thread."""
        device = self._passes.device
        use_threads(self._passes.fold.config.train.math_threads)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # A GPU's backward passes would share one thread, on which the first to wait would hold up the others.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for mode in [exact.in_this_thread(), *modes]:
            stack.enter_context(mode)

    def _measure_graph(self, stack: ExitStack) -> dict[int, int] | None:
        if self.graph_bytes_per_row is not None or not self._passes.fold.config.joins_shards:
            return None
        weights, sizes = {parameter.data_ptr() for parameter in self._flat_model.parameters}, {}

        def count(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided and not tensor.is_nested and tensor.data_ptr() not in weights:
                sizes[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor))
        return sizes

    def _note_graph(self, sizes: dict[int, int] | None, rows: int) -> None:
        if sizes is not None:
            self.graph_bytes_per_row = sum(sizes.values()) / rows

    @contextmanager
    def _put_aside(self) -> Iterator[None]:
        """An abandoned shard gets nothing back."""
        model, device = self._flat_model, self._passes.device
        norms, model.batch_norms.shard = model.batch_norms.shard, ShardNorms()
        restore_buffers = model.buffers.put_aside() if self._has_other_buffers else lambda: None
        with_gradients = model.parameters if private_api.is_in_backward_pass() else ()
        gradients = [(one, one.grad) for one in with_gradients if one.grad is not None]
        for parameter, _ in gradients:
            parameter.grad = None
        trainer = trainer_of(model.module) if self._passes.fold.config.model.lightning else None
        logged = trainer.logged if trainer else {}
        states = torch.get_rng_state(), random.getstate(), device.type == "cuda" and torch.cuda.get_rng_state(device)
        # To copy the state of NumPy's generator takes longer than all the rest.
        generator = _swap_generator(self._spare_generators.pop() if self._spare_generators else np.random.MT19937(0))
        yield
        self._spare_generators.append(_swap_generator(generator))
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if isinstance(states[2], Tensor):
            torch.cuda.set_rng_state(states[2], device)
        if trainer:
            trainer.logged = logged
        for parameter, gradient in gradients:
            parameter.grad = gradient
        restore_buffers()
        model.batch_norms.shard = norms


def _swap_generator(new: Any) -> Any:
    old = np.random.get_bit_generator()  # type: ignore[attr-defined]
    np.random.set_bit_generator(new)  # type: ignore[attr-defined]
    return old

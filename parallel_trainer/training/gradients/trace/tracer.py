"""Notes the operators that a function calls, and stops it before anything that a trace would get wrong.

No value may decide what is called. Python cannot read one, since the methods that would are taken away. Nor can C++
between two operators read a length or an index, since tensors of whole numbers have no memory then. What C++ reads only
when no tracer listens is for `eager_calls` to find.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from parallel_trainer.support import private_api
from parallel_trainer.training.gradients.trace.harmless import is_trusted
from parallel_trainer.training.gradients.trace.program import (
    Exchanging,
    NotTraceable,
    Step,
    Trace,
    View,
    made_up,
    name_of,
    views_in,
)
from parallel_trainer.training.types.exchange import Answer, Request

_ATEN = torch.ops.aten
_MOST_STEPS = 10_000

# These give Python a tensor's values or memory, at times without any operator, as within torch.tensor([a, b]).
_READERS = """
    item tolist numpy data_ptr __bool__ __complex__ __float__ __index__ __int__ __dlpack__
    """.split()

# Their results' shapes follow from values, or they move a tensor to other memory, though no tag says so.
_UNTAGGED = frozenset(["_pack_padded_sequence", "resize_", "resize_as_", "set_"])

# These use only their first argument's shape. Each is traced as torch computes it: new memory, and then a fill.
_FILLS = {
    **dict.fromkeys(["empty_like", "new_empty", "new_empty_strided"]),
    **dict.fromkeys(["zeros_like", "new_zeros"], lambda args: (_ATEN.zero_.default,)),
    **dict.fromkeys(["ones_like", "new_ones"], lambda args: (_ATEN.fill_.Scalar, 1)),
    **dict.fromkeys(["full_like", "new_full"], lambda args: (_ATEN.fill_.Scalar, args[-1])),
    "rand_like": lambda args: (_ATEN.uniform_.default,),
    "randn_like": lambda args: (_ATEN.normal_.default,),
}


class Tracer:
    """`outside()` gives the tensors that the function may read without being given them, such as the weights.

    The `inputs` must own their memory, as a clone does.
    """

    def __init__(self, inputs: Sequence[Tensor], outside: Callable[[], Sequence[Tensor]]) -> None:
        self.called: list[str] = []
        """The name of each operator, including those that are no step."""
        self._find_outside = outside
        self._hidden: dict[StorageWeakRef, tuple[UntypedStorage, UntypedStorage]] = {}  # each with its values
        self._blocks: dict[StorageWeakRef, int] = {}
        self._made: dict[int, View] = {}
        self._outside: dict[int, Tensor] = {}
        self._steps: list[Step] = []
        self._refusal: str | None = None
        self._given = inputs
        self._inputs = [self._new(tensor) for tensor in inputs]

    def trace(self, function: Callable[[], Sequence[Tensor]]) -> Trace:
        self._hide(self._given)
        try:
            with self._refusing_reads(), private_api.intercept_operators(self._intercept):
                outputs = function()
        except RuntimeError as error:
            if "data is not allocated" in str(error):
                raise NotTraceable("it calls a function that reads a tensor's value in C++") from None
            raise
        finally:
            self._reveal(list(self._hidden))
        if self._refusal is not None:  # the function has caught it
            raise NotTraceable(self._refusal)
        return Trace(self._inputs, self._outside, self._steps, list(map(self._view, outputs)))

    def exchange(self, request: Request) -> Answer:
        """Note a step that waits for the other shards, in place of those that make up its answer."""
        first, answer = len(self._steps), made_up(request)
        with _unwatched():
            given, results = tuple(map(self._view, request.values)), self._with_views(tuple(answer))
            self._steps[first:] = [Step(Exchanging(request._replace(values=[])), given, {}, results)]
        return answer

    def _intercept(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _unwatched():
            try:
                self.called.append(name_of(operator))
                given = _whole_numbers_in([*args, *kwargs.values()])
                self._reveal(map(memory_of, given))
                result = self._call(operator, args, kwargs)
                self._hide([*given, *_whole_numbers_in([result])])
                return result
            except Exception:
                self._refusal = f"{operator} raises an error"
                raise

    def _call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, tags = name_of(operator), operator.tags
        self._check(operator, args)
        if name == "lift_fresh":  # a tensor of Python's numbers, which later steps may overwrite
            self._steps.append(Step(_ATEN.clone.default, (self._constant(args[0].clone()),), {}, self._new(args[0])))
            return operator(*args)
        if name in _FILLS:
            result = operator(*args, **kwargs)
            made = self._new(result)
            self._steps.append(made.allocation())
            fill = _FILLS[name]
            if fill is not None:
                function, *more = fill(args)
                self._steps.append(Step(function, (made, *more), {}, None, (made.block,), name.startswith("rand")))
            return result
        given, named = self._with_views(args), {key: self._with_views(value) for key, value in kwargs.items()}
        writes = () if torch.Tag.inplace_view in tags else tuple(_written(operator, given, named))
        if any(block in self._outside or block < len(self._inputs) for block in writes):
            self._refuse("it writes to its inputs, a buffer or another tensor that outlives the shard")
        result = operator(*args, **kwargs)
        many = isinstance(result, tuple | list)
        results = tuple(map(self._if_new, result)) if many else self._if_new(result)
        if writes or result is None or any(views_in(results)):  # or else it only made views
            # On a CPU, the attention kernel has no dropout.
            draws = torch.Tag.nondeterministic_seeded in tags and "attention" not in name
            self._steps.append(Step(operator, given, named, results, writes, draws))
        return result

    def _check(self, operator: Any, args: tuple[Any, ...]) -> None:
        name, tags = name_of(operator), operator.tags
        by_numbers = name == "index" and all(
            index is None or index.dtype not in (torch.bool, torch.uint8) for index in args[1]
        )
        if torch.Tag.data_dependent_output in tags:
            self._refuse("it reads a tensor's value, or calls a function that does")
        if (torch.Tag.dynamic_output_shape in tags and not by_numbers) or name in _UNTAGGED:
            self._refuse(f"it calls {name}, whose shapes depend on values")
        if operator.namespace != "aten":
            self._refuse(f"it calls the operator {operator}")
        if len(self._steps) > _MOST_STEPS:
            self._refuse(f"it calls more than {_MOST_STEPS:,} operators")

    def _with_views(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            self._refuse("it has a generator of its own")
        if isinstance(value, tuple | list):
            return type(value)(map(self._with_views, value))
        return self._view(value) if isinstance(value, Tensor) else value

    def _view(self, tensor: Tensor) -> View:
        memory = self._memory(tensor)
        block = self._blocks.get(memory)
        if block is None:
            if tensor.numel() and memory not in map(memory_of, self._find_outside()):
                self._refuse("it uses a tensor that belongs to neither the model nor the loss")
            return self._constant(tensor.detach())
        if block in self._made and self._made[block].dtype != tensor.dtype:
            self._refuse("it views a tensor as another type")
        return View.of(block, tensor)

    def _if_new(self, result: Any) -> View | None:
        if result is not None and not isinstance(result, Tensor):
            self._refuse("it reads a tensor's value, or calls a function that does")
        return None if result is None or self._memory(result) in self._blocks else self._new(result)

    def _new(self, tensor: Tensor) -> View:
        block = self._blocks[self._memory(tensor)] = len(self._made) + len(self._outside)
        self._made[block] = View.of(block, tensor)
        return self._made[block]

    def _constant(self, tensor: Tensor) -> View:
        block = self._blocks[self._memory(tensor)] = len(self._made) + len(self._outside)
        self._outside[block] = tensor
        return View.of(block, tensor)

    def _memory(self, tensor: Tensor) -> StorageWeakRef:
        unusual = tensor.is_nested or tensor.is_quantized or tensor.is_complex() or tensor.is_neg()
        if unusual or tensor.layout != torch.strided or not tensor.is_cpu:
            self._refuse("it uses a sparse, complex, nested or quantized tensor")
        return memory_of(tensor)

    def _hide(self, tensors: Sequence[Tensor]) -> None:
        """Take away the memory of the shard's own whole numbers. Torch then refuses to read them."""
        for tensor in _whole_numbers_in(tensors):
            memory, storage = memory_of(tensor), tensor.untyped_storage()
            if self._blocks.get(memory) in self._made and memory not in self._hidden and storage.resizable():
                self._hidden[memory] = storage, storage.clone()
                storage.resize_(0)

    def _reveal(self, memories: Iterable[StorageWeakRef]) -> None:
        for memory in memories:
            if memory in self._hidden:
                storage, values = self._hidden.pop(memory)
                storage.resize_(values.nbytes())
                storage.copy_(values)

    @contextmanager
    def _refusing_reads(self) -> Iterator[None]:
        own = {name: vars(Tensor).get(name) for name in _READERS}
        for name in own:
            setattr(
                Tensor,
                name,
                lambda *args, **kwargs: self._refuse("it reads a tensor's value, or calls a function that does"),
            )
        try:
            yield
        finally:
            for name, method in own.items():
                if method is None:
                    delattr(Tensor, name)
                else:
                    setattr(Tensor, name, method)

    def _refuse(self, reason: str) -> NoReturn:
        """Put the name of the user's function in place of "it"."""
        frame = private_api.calling_frame()
        while frame and frame.f_code is not Tracer.trace.__code__ and is_trusted(frame.f_globals.get("__name__")):
            frame = frame.f_back
        name = frame.f_code.co_qualname if frame and frame.f_code is not Tracer.trace.__code__ else "it"
        self._refusal = self._refusal or name + reason.removeprefix("it")
        raise NotTraceable(self._refusal)


@contextmanager
def _unwatched() -> Iterator[None]:
    """Take away the profiler that `PythonState` watches with, which would look at the tracer's own calls."""
    profiler = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(profiler)


def memory_of(tensor: Tensor) -> StorageWeakRef:
    """While this lives, no other memory can be mistaken for the tensor's, though that may be freed."""
    return StorageWeakRef(tensor.untyped_storage())


def _whole_numbers_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, tuple | list):
            found += _whole_numbers_in(value)
        elif isinstance(value, Tensor) and value.layout == torch.strided and not value.is_floating_point():
            found.append(value)
    return found


def _written(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[int]:
    schema = private_api.schema_of(operator)
    is_training_norm = name_of(operator) == "native_batch_norm" and args[5]  # whose schema hides its writes
    for argument, value in itertools.zip_longest(schema.arguments, args):
        if (argument.alias_info and argument.alias_info.is_write) or (is_training_norm and "running" in argument.name):
            if argument.is_out:
                raise NotTraceable("it passes `out` to an operator")
            yield from (view.block for view in views_in(kwargs.get(argument.name, value)))

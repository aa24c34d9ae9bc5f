"""Hands each call of an operator to its rule, or refuses it."""

import atexit
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from parallel_trainer.exact import (  # noqa: F401  (they fill the table)
    activations,
    arithmetic,
    convolution,
    draws,
    losses,
    normalisation,
    optimizers,
    products,
    resampling,
    scattering,
)
from parallel_trainer.exact.composites import COMPOSITES, in_ordinary_operators
from parallel_trainer.exact.rules import ONE_ANSWER, RULES, NoExactForm, aten
from parallel_trainer.support import private_api
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import map_leaves

Kernel = Callable[..., Any]

_FLOATS = torch.float32, torch.float64
_SORTS = "sort", "topk"  # whose order of ties matters for whole numbers too
_IF_REAL = frozenset(["abs", "div", "mul", "reciprocal", "sgn"])  # they have one answer, but not for complex numbers
_WITHOUT_ARITHMETIC = "profiler", "c10d", "prim"

# The rules do not check their arguments, so an operator's first calls are also tried on torch's kernel. That is not
# needed where torch itself makes the call, or where the rule calls that kernel.
_TRIALS = 256
_NEEDS_NO_TRIAL = re.compile("backward|^_fused|mm$|^convolution")

_switched_on: list[ExitStack] = []


def is_on() -> bool:
    return bool(_switched_on)


def switch(on: bool) -> None:
    """It holds for this thread, and for the processes that are forked from it."""
    if on and not is_on():
        _switched_on.append(stack := ExitStack())
        stack.enter_context(in_ordinary_operators())
        stack.enter_context(in_this_thread())
    elif is_on() and not on:
        _switched_on.pop().close()


atexit.register(switch, False)  # while torch is still there to be restored


def in_this_thread() -> AbstractContextManager[Any]:
    """Return a context in which another thread has the arithmetic that is switched on."""
    return private_api.intercept_operators(_call) if is_on() else nullcontext()


def replacement(operator: Any, keywords: Mapping[str, Any]) -> Kernel | None:
    """Return what to call in an operator's place where no call is intercepted; or None if it is exact as it is."""
    is_scaled = "alpha" in keywords or operator is aten.add.Scalar or operator is aten.sub.Scalar
    name = operator.overloadpacket.__name__.removesuffix("_")
    if name in _IF_REAL or (name in ("add", "sub") and not is_scaled):
        return None
    return None if (kernel := _kernel(operator)) is operator else kernel


def _call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _kernel(operator)(*args, **kwargs)


@functools.cache
def _kernel(operator: Any) -> Kernel:
    name, is_aten = operator.overloadpacket.__name__, operator.namespace == "aten"
    plain = name.removesuffix("_")
    if operator.namespace in _WITHOUT_ARITHMETIC or operator.is_view or torch.Tag.inplace_view in operator.tags:
        return operator
    if is_aten and plain in ONE_ANSWER - _IF_REAL:
        return operator
    found = _rule_for(name) if is_aten else None
    if found is None and (name in COMPOSITES or private_api.is_composite(operator)):  # where autograd is skipped
        return functools.partial(_intercepted, COMPOSITES.get(name, operator.decompose))
    has_one_answer_for_whole_numbers = is_aten and not _draws(operator) and name not in _SORTS
    outs = [own.name for own in private_api.schema_of(operator).arguments if own.is_out]
    trials = iter(range(0 if _NEEDS_NO_TRIAL.search(name) or plain in _IF_REAL else _TRIALS))

    @functools.wraps(operator, (), ())
    def kernel(*args: Any, **kwargs: Any) -> Any:
        tensors = _tensors(args)
        if tensors[0].is_meta if tensors else str(kwargs.get("device")) == "meta":  # which have no values
            return operator(*args, **kwargs)
        if has_one_answer_for_whole_numbers and _is_whole(tensors):
            result = operator(*args, **kwargs)
            if _is_whole(_tensors([result])):
                return result
        try:
            _check_kinds(tensors, kwargs.get("dtype"))
            if found is None:
                raise NoExactForm
            if next(trials, None) is not None:
                _try(operator, args, kwargs)
            places = [kwargs.pop(own) for own in outs]
            return _written(found(*args, **kwargs), places) if places else found(*args, **kwargs)
        except NoExactForm as limit:
            raise _refusal(name, limit) from None

    return kernel


def _draws(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def _try(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Have torch's own kernel raise its error for arguments that are wrong. Its result is thrown away."""
    args, kwargs = map_leaves(lambda own: own.clone() if isinstance(own, Tensor) else own, (args, kwargs))
    with torch.random.fork_rng([], _draws(operator)):
        operator(*args, **kwargs | ({"generator": None} if "generator" in kwargs else {}))


def _written(results: Any, places: list[Tensor]) -> Any:
    for place, result in zip(places, _tensors([results]), strict=True):
        (place if place.shape == result.shape else place.resize_(result.shape)).copy_(result)
    return tuple(places) if len(places) > 1 else places[0]


def _rule_for(name: str) -> Kernel | None:
    plain = name.removesuffix("_")
    if name in RULES or plain in ONE_ANSWER:
        return RULES.get(name) or getattr(aten, name)
    if name.startswith("_foreach_") and (each := _rule_for(name.removeprefix("_foreach_"))):
        return functools.partial(_for_each, each, plain != name)
    if plain in RULES:
        return lambda x, *args, **kwargs: x.copy_(RULES[plain](x, *args, **kwargs))
    return None


def _for_each(each: Kernel, in_place: bool, *args: Any, **kwargs: Any) -> list[Tensor] | None:
    columns = (own if isinstance(own, list | tuple) else [own] * len(args[0]) for own in args)
    results = [each(*own, **kwargs) for own in zip(*columns, strict=True)]
    return None if in_place else results


def _intercepted(function: Kernel, *args: Any, **kwargs: Any) -> Any:
    with in_this_thread():
        return function(*args, **kwargs)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple) and value and type(value[0]) is not int:
            found += _tensors(value)
    return found


def _is_whole(tensors: list[Tensor]) -> bool:
    for tensor in tensors:  # noqa: SIM110  (a generator would double the cost)
        if tensor.is_floating_point() or tensor.is_complex():
            return False
    return True


def _check_kinds(tensors: list[Tensor], wanted: torch.dtype | None) -> None:
    for dtype in [*(tensor.dtype for tensor in tensors), wanted or torch.float32]:
        if dtype not in _FLOATS and (dtype.is_floating_point or dtype.is_complex):
            raise NoExactForm(f"{str(dtype).removeprefix('torch.')} numbers")
    for tensor in tensors:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            raise NoExactForm("sparse tensors" if tensor.is_cpu else f"tensors on {tensor.device}")


def _refusal(name: str, limit: NoExactForm) -> InputError:
    problem = f"{_caller()} calls {name}, which has no exact form" + "".join(f" for {own}" for own in limit.args)
    return InputError(f"{problem}. Compute it from other operators, or remove train.portable.", "train.portable")


def _caller() -> str:
    frames = [own.frame for own in inspect.stack(0)]
    modules = [own for frame in frames if isinstance(own := frame.f_locals.get("self"), nn.Module)]
    if modules:
        path = next((name for name, own in modules[-1].named_modules() if own is modules[0]), "")
        return f'The layer "{path}" ({type(modules[0]).__name__})' if path else type(modules[0]).__name__
    if private_api.is_in_backward_pass():
        return "The backward pass"
    ours = "torch", __name__.partition(".")[0]
    theirs = (own for own in frames if own.f_globals.get("__name__", "").partition(".")[0] not in ours)
    return next((own.f_code.co_qualname for own in theirs), "The trainer")

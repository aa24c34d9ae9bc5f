"""Hands each call of an operator to its rule, or refuses it."""

import functools
import inspect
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
from parallel_trainer.exact.composites import in_ordinary_operators
from parallel_trainer.exact.rules import ONE_ANSWER, RULES, NoExactForm, aten
from parallel_trainer.support import private_api
from parallel_trainer.support.errors import InputError

Kernel = Callable[..., Any]

_FLOATS = torch.float32, torch.float64
_SORTS = "sort", "topk"  # whose order of ties matters for whole numbers too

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


def in_this_thread() -> AbstractContextManager[Any]:
    """Return a context in which another thread has the arithmetic that is switched on."""
    return private_api.intercept_operators(_call) if is_on() else nullcontext()


def replacement(operator: Any, keywords: Mapping[str, Any]) -> Kernel | None:
    """Return what to call in an operator's place where no call is intercepted; or None if it is exact as it is."""
    is_scaled = "alpha" in keywords or operator is aten.add.Scalar or operator is aten.sub.Scalar
    if operator.overloadpacket in (aten.add, aten.add_, aten.sub, aten.sub_) and not is_scaled:
        return None
    return None if (kernel := _kernel(operator)) is operator else kernel


def _call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _kernel(operator)(*args, **kwargs)


@functools.cache
def _kernel(operator: Any) -> Kernel:
    name, is_aten = operator.overloadpacket.__name__, operator.namespace == "aten"
    if (
        operator.namespace in ("profiler", "c10d", "prim")
        or operator.is_view
        or torch.Tag.inplace_view in operator.tags
    ):
        return operator
    if is_aten and name.removesuffix("_") in ONE_ANSWER:
        return operator
    found = _rule_for(name) if is_aten else None
    if found is None and private_api.is_composite(operator):  # these come whole where autograd is skipped
        return functools.partial(_decomposed, operator)
    is_exact_on_whole_numbers = (
        is_aten and torch.Tag.nondeterministic_seeded not in operator.tags and name not in _SORTS
    )

    def kernel(*args: Any, **kwargs: Any) -> Any:
        tensors = _tensors(args)
        if tensors[0].is_meta if tensors else str(kwargs.get("device")) == "meta":  # which have no values
            return operator(*args, **kwargs)
        if is_exact_on_whole_numbers and _is_whole(tensors):
            result = operator(*args, **kwargs)
            if _is_whole(_tensors([result])):
                return result
        try:
            _check_kinds(tensors)
            if found is None:
                raise NoExactForm
            if (out := kwargs.pop("out", None)) is None:
                return found(*args, **kwargs)
            result = found(*args, **kwargs)
            return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        except NoExactForm as limit:
            raise _refusal(name, limit) from None

    return kernel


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


def _decomposed(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with in_this_thread():
        return operator.decompose(*args, **kwargs)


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


def _check_kinds(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype not in _FLOATS and not _is_whole([tensor]):
            raise NoExactForm(f"{str(tensor.dtype).removeprefix('torch.')} numbers")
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

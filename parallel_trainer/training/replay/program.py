"""Compiles a record into a Python function, with a line for each step. Its text holds only names made here."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from parallel_trainer import private_api
from parallel_trainer.training.replay.record import Record, View, views_in

Program = Callable[..., list[Tensor]]

# These take an operator's arguments as they are, and parse them in a third of the time that the operator takes.
_BINDINGS = frozenset(
    """
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data add addmm all bmm cat div embedding
    empty_strided mm mul native_batch_norm native_layer_norm ne relu sigmoid sub sum tanh
    """.split()
)
_METHODS = frozenset(["add_", "bernoulli_", "div_", "fill_", "mul_", "relu_", "zero_"])


def compile_record(record: Record) -> Program:
    """The function takes tensors that lie as `record.inputs` do. It frees each block after its last use."""
    names: dict[str, Any] = {"below_autograd": private_api.below_autograd}
    held = {view.block: view for view in record.inputs}

    def constant(value: Any) -> str:
        names[name := f"c{len(names)}"] = value
        return name

    def spelt(value: Any) -> str:
        if not isinstance(value, View):
            return f"[{', '.join(map(spelt, value))}]" if any(views_in(value)) else constant(value)
        if value.block in record.outside:
            return constant(value.onto(record.outside[value.block]))
        return f"b{value.block}" + _seen_as(held[value.block], value)

    last_use = {view.block: at for at, step in enumerate(record.steps) for view in step.reads}
    for block in [*record.outside, *(view.block for view in record.outputs)]:
        last_use.pop(block, None)
    lines = []
    for at, step in enumerate(record.steps):
        arguments = [*map(spelt, step.args), *(f"{key}={spelt(value)}" for key, value in step.kwargs.items())]
        lines.append(f"{_target(step.results)}{constant(fastest(step.function))}({', '.join(arguments)})")
        held |= {view.block: view for view in views_in(step.results)}
        lines += [f"del b{block}" for block in {view.block for view in step.reads} if last_use.get(block) == at]
    lines.append(f"return [{', '.join(map(spelt, record.outputs))}]")
    head = f"def program({', '.join(f'b{view.block}' for view in record.inputs)}):\n with below_autograd():"
    exec(compile("\n  ".join([head, *lines]), "<record>", "exec"), names)
    return names.pop("program")


@functools.lru_cache(maxsize=512)
def _fastest_form(operator: Any) -> Callable[..., Any]:
    if (name := name_of(operator)) in _BINDINGS:
        return getattr(torch, name)
    return getattr(Tensor, name) if name in _METHODS else private_api.kernel_of(operator)


def fastest(function: Callable[..., Any]) -> Callable[..., Any]:
    return _fastest_form(function) if name_of(function) else function


def name_of(function: Callable[..., Any]) -> str:
    """Return an operator's name without its overload, such as "add_"; or nothing for any other function."""
    return getattr(getattr(function, "overloadpacket", None), "__name__", "")


def _seen_as(held: View, view: View) -> str:
    if view == held:
        return ""
    return f".as_strided({view.shape}, {view.strides}, {view.offset})"


def _target(results: View | tuple[View | None, ...] | None) -> str:
    if isinstance(results, View):
        return f"b{results.block} = "
    return "".join(f"b{view.block}, " if view else "_, " for view in results) + "= " if results else ""

"""The trace of a training shard: from its inputs to its loss terms, gradients and BatchNorm's moments."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from parallel_trainer import exact
from parallel_trainer.objectives import reading
from parallel_trainer.objectives.losses import FromModel
from parallel_trainer.objectives.terms import Term
from parallel_trainer.support import private_api
from parallel_trainer.support.nested import map_leaves
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial, losses_of
from parallel_trainer.training.gradients.eager import begin_norms, objectives
from parallel_trainer.training.gradients.trace.eager_calls import require_same_kernels
from parallel_trainer.training.gradients.trace.program import (
    NotTraceable,
    Trace,
    View,
    compile_trace,
    made_up,
    run_alone,
    same_bits,
)
from parallel_trainer.training.gradients.trace.python_state import PythonState
from parallel_trainer.training.gradients.trace.tracer import Tracer, memory_of
from parallel_trainer.training.model.batch_norm import LayerCall
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.model.layer_rules import phase_parameters
from parallel_trainer.training.passes.forward import Given, precision, shard_pass
from parallel_trainer.training.types.exchange import Exchange
from parallel_trainer.training.types.reduction import TermGroup
from parallel_trainer.training.types.shards import Shard

_JITTER = 1e-3


class Results(NamedTuple):
    terms: list[Term]
    gradients: dict[TermGroup, dict[int, Tensor]]  # by the number of the parameter
    norms: list[LayerCall]
    output: Tensor | None  # if the training pass is scored

    def tensors(self) -> list[Tensor]:
        """Return the tensors among them, in the order in which `with_tensors` takes them."""
        losses = [value for term in self.terms for value in (term.total, term.weight)]
        gradients = [gradient for own in self.gradients.values() for gradient in own.values()]
        values = [*losses, *gradients, *(call.moments for call in self.norms), self.output]
        return [value for value in values if isinstance(value, Tensor)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Results":
        rest = iter(tensors)
        return Results(
            [
                Term(name, next(rest), next(rest) if isinstance(weight, Tensor) else weight, by_rows)
                for name, _, weight, by_rows, _ in self.terms
            ],
            {group: dict(zip(own, rest, strict=False)) for group, own in self.gradients.items()},
            [LayerCall(*call[:-1], next(rest)) for call in self.norms],
            next(rest, None),
        )


@dataclass(frozen=True)
class ShardTrace:
    trace: Trace
    form: Results  # of what the trace's outputs are
    weights: int | None  # the block that is the flat weights

    @functools.cached_property
    def draws(self) -> bool:
        return any(step.draws for step in self.trace.steps)

    @functools.cached_property
    def exchanges(self) -> int:
        return sum(step.exchanges for step in self.trace.steps)

    @functools.cached_property
    def masks(self) -> dict[TermGroup, int]:
        return {group: sum(1 << number for number in own) for group, own in self.form.gradients.items()}

    @property
    def gradient_views(self) -> dict[int, View]:
        """Where the first group's gradients are."""
        views: Any = self.trace.outputs
        return cast(dict[int, View], next(iter(self.form.with_tensors(views).gradients.values()), {}))


def roots_of(trial: Trial, flat_model: FlatModel) -> list[Any]:
    return [flat_model.module, *losses_of(trial, flat_model.module)]


def trace_shard(fold: Fold, flat_model: FlatModel, state: PythonState, shard: Shard, given: Given) -> ShardTrace:
    """Raises `NotTraceable`. Either way it changes nothing: in the model, the generator or the user's variables.

    The trace must call the kernels of an eager pass, and give its bits. Both use weights with some noise on them,
    since biases of 0 and scales of 1 would hide a difference in rounding.
    """
    trial, drawn, noisy = fold.trial, torch.get_rng_state(), torch.empty_like(flat_model.weights)
    noisy.uniform_(0, _JITTER, generator=torch.Generator().manual_seed(0)).add_(flat_model.weights)
    described(given)  # which refuses what a copy would hide
    given = Given._make([*map_leaves(_copy, given[:3]), given.rows])
    tensors = described(given)[1]
    if given.weights is not None and not isinstance(trial.loss, FromModel):
        trial.losses_take_weights  # noqa: B018  (the first look runs `inspect`, which is no part of a shard)

    phases = phase_parameters(fold.config, flat_model.module)
    wanted = set(phases[shard.phase] if phases else flat_model.parameters)
    trained = {at: one for at, one in enumerate(flat_model.parameters) if one in wanted and one.requires_grad}

    def eagerly(exchange: Exchange) -> Results:
        return _eagerly(fold, flat_model, shard, given, trained, exchange if shard.exchanges else None)

    def watched() -> list[Tensor]:
        with state.watching(), reading.tracing():
            return eagerly(tracer.exchange).tensors()

    try:
        with _borrowing(flat_model, noisy):
            tracer = Tracer(tensors, lambda: [noisy, *state.tensors])
            trace = tracer.trace(watched).pruned()
            torch.set_rng_state(drawn)
            with reading.tracing(), private_api.profiled_calls() as eager_calls:
                eager = eagerly(made_up)
        if not exact.is_on():  # which listens to eager code too, so that has no other path
            require_same_kernels(eager_calls, tracer.called)
        expected = [*eager.tensors(), torch.get_rng_state()]
        torch.set_rng_state(drawn)
        if not same_bits([*run_alone(compile_trace(trace)(*tensors)), torch.get_rng_state()], expected):
            raise NotTraceable("its trace does not give the eager bits")
    except Exception as error:
        raise NotTraceable(f"tracing it raises a {type(error).__name__}") from error
    finally:
        torch.set_rng_state(drawn)
        flat_model.batch_norms.take_calls()
    state.look_again()
    weights = next((block for block, own in trace.outside.items() if memory_of(own) == memory_of(noisy)), None)
    if weights is not None:
        trace.outside[weights] = flat_model.weights
    return ShardTrace(trace, eager.with_tensors([torch.empty(0)] * len(trace.outputs)), weights)


def described(given: Given) -> tuple[Hashable, list[Tensor]]:
    """Return what shards must share to share a trace, and the tensors in which they may differ."""
    tensors: list[Tensor] = []

    def form(value: Any) -> Hashable:
        kind = type(value)
        if kind is Tensor and value.layout == torch.strided and not value.storage_offset():
            tensors.append(value)
            return value.shape, value.stride(), value.dtype, value.requires_grad
        if kind is tuple or kind is list:
            return kind, *map(form, value)
        if kind is dict:
            return kind, *value, *map(form, value.values())
        if value is None:
            return None
        raise NotTraceable(f"its inputs hold a {'view of a tensor' if kind is Tensor else kind.__name__}")

    signature = given.rows, form(given.inputs), form(given.target), form(given.weights)
    if len(set(map(Tensor.data_ptr, tensors))) < len(tensors):
        raise NotTraceable("its inputs share memory")
    return signature, tensors


def _copy(tensor: Tensor) -> Tensor:
    """Return a tensor that lies as this one does, in memory of its own."""
    view = View.of(0, tensor)
    memory = tensor.detach().as_strided((view.extent,), (1,)).clone()
    return view.onto(memory).requires_grad_(tensor.requires_grad)


def _eagerly(
    fold: Fold, flat_model: FlatModel, shard: Shard, given: Given, trained: dict[int, Any], exchange: Exchange | None
) -> Results:
    def counts(term: Term) -> bool:
        """A shard without a valid target must fail before its gradients reach the others."""
        if exchange is not None and isinstance(term.weight, Tensor):
            reading.require_in_traces(term.weight > 0)
        return True

    trial = fold.trial
    begin_norms(fold, flat_model, exchange)
    with precision(trial, "cpu", caches=exchange is None):
        done = shard_pass(fold, flat_model.module, given, shard)
    if trial.config.train.metrics and not isinstance(done.output, Tensor):
        raise NotTraceable("train.metrics scores outputs that are not one tensor")
    groups, gradients = objectives(fold, flat_model, shard, done, counts, exchange), {}
    for count, (group, total) in enumerate(groups.items(), 1):
        found = torch.autograd.grad(total, list(trained.values()), retain_graph=count < len(groups), allow_unused=True)
        gradients[group] = {at: own for at, own in zip(trained, found, strict=True) if own is not None}
    output = done.output if trial.config.train.metrics else None
    return Results(done.terms, gradients, flat_model.batch_norms.take_calls(), output)


@contextmanager
def _borrowing(flat_model: FlatModel, weights: Tensor) -> Iterator[None]:
    def point_at(flat: Tensor) -> None:
        for parameter, view in zip(flat_model.parameters, flat_model.layout.views(flat), strict=True):
            if view.numel():  # a frozen parameter lies elsewhere
                private_api.set_data(parameter, view)

    point_at(weights)
    try:
        yield
    finally:
        point_at(flat_model.weights)

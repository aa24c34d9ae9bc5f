"""The same rows through plain PyTorch and through the engine, each on a model of its own."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parallel_trainer.config.built_in import LOGGED
from parallel_trainer.engine.devices import flatten
from parallel_trainer.objectives.terms import Totals, is_finite, totals_of
from parallel_trainer.runtime.weights import cast, is_dense
from parallel_trainer.support import private_api
from parallel_trainer.support.seeds import Purpose
from parallel_trainer.training.fold.fold import Fold, set_epoch_hooks
from parallel_trainer.training.fold.trial import loss_modules
from parallel_trainer.training.gradients.batch import joined_gradients
from parallel_trainer.training.gradients.runner import ShardRunner
from parallel_trainer.training.model.flat_model import private_memory
from parallel_trainer.training.model.layer_rules import by_parameter, phase_parameters
from parallel_trainer.training.passes.bptt import reader_for, unroll
from parallel_trainer.training.passes.forward import Given, Pass, defers_loss, score, shard_pass
from parallel_trainer.training.passes.shard import seed_pass
from parallel_trainer.training.types.reduction import GradientSum, Vectors, add_siblings, add_sums, mean_gradient
from parallel_trainer.training.types.shards import Clock, Round, Shard, Subset

_LOSS_TOLERANCE = 1e-4
_TENSOR_TOLERANCE = 1e-2  # rounding alone can flip a ReLU, which moves a gradient by more than it moves the loss


class Step(NamedTuple):
    """What one batch would do to a model."""

    totals: Totals
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]
    output: Any = None
    target: Any = None
    has_scalar: bool = False  # among the terms of its loss

    @property
    def is_finite(self) -> bool:
        sums = [abs(one.sum().item()) for one in self.gradients.values()]
        return is_finite(self.totals) and all(map(math.isfinite, sums))


class PlainModel:
    """A model as a hand-written loop has it. Every step starts from its initial buffers."""

    def __init__(self, fold: Fold, module: nn.Module, device: str | None) -> None:
        self.fold, self.module, self._device = fold, module.to(device or "cpu"), torch.device(device or "cpu")
        for loss in loss_modules(fold.trial, module):
            loss.to(self._device)
        self.inner_backward = False  # whether a forward pass has left gradients on the parameters
        cast(module, fold.trial.dtype)
        for parameter, first_epoch in by_parameter(fold.config, module, "train_from_epoch").items():
            parameter.requires_grad_(first_epoch <= 1)
        fold.seed(Purpose.EPOCH, 1)
        with torch.no_grad():
            getattr(module, "set_epoch", lambda epoch: None)(1)
        self.initial_buffers = _copied_buffers(module)
        self._slots = [
            (buffers, attribute, buffer)
            for buffers in map(private_api.own_buffers, module.modules())
            for attribute, buffer in buffers.items()
        ]

    def step(self, shard: Shard, on_read: Callable[[Any, Any], None] | None = None) -> Step:
        """Compute a shard as a whole batch. `on_read` is given its inputs and target."""
        with torch.set_grad_enabled(shard.subset == Subset.TRAINING):
            passes = self.forward(shard, on_read)
            left = (parameter.grad for parameter in self.module.parameters() if parameter.grad is not None)
            self.inner_backward |= any(bool(gradient.to_dense().any()) for gradient in left)
            terms = [term for done in passes for term in done.terms if any(term.read())]
            totals = {name: total for name, total in totals_of(terms).items() if total[1]}
            terms = [term for term in terms if term.name in totals]
            if means := [term.total / totals[term.name][1] for term in terms if term.total.requires_grad]:
                phases = phase_parameters(self.fold.config, self.module)
                trained = [one for one in phases[shard.phase] if one.requires_grad] if phases else None
                if trained != []:
                    torch.autograd.backward(means, inputs=trained)
        gradients = {name: p.grad.to_dense() for name, p in self.module.named_parameters() if p.grad is not None}
        has_scalar = any(term.is_scalar for term in terms)
        return Step(totals, gradients, _copied_buffers(self.module), passes[-1].output, passes[-1].target, has_scalar)

    def outputs(self, shard: Shard) -> Any:
        """Return what the model gives for a shard's rows, without its loss."""
        with torch.no_grad():
            return self.forward(shard._replace(subset=Subset.UNLABELLED))[0].output

    def _reset(self, training: bool) -> None:
        copies = {id(buffer): buffer.detach().clone() for *_, buffer in self._slots if buffer is not None}
        for buffers, attribute, buffer in self._slots:
            buffers[attribute] = copies.get(id(buffer))
        for parameter in self.module.parameters():
            parameter.grad = None
        self.module.train(training)

    def forward(self, shard: Shard, on_read: Callable[[Any, Any], None] | None = None) -> list[Pass]:
        self._reset(shard.subset == Subset.TRAINING)
        fold, trial = self.fold, self.fold.trial
        seed = fold.seed(Purpose.TRAINING, shard.epochs_run, shard.batch, shard.position)
        reader = reader_for(fold, self._device)

        def read(shard: Shard) -> tuple[Any, Any]:
            pair = reader.read(shard, seed)
            seed_pass(fold, shard)
            if on_read is not None:
                on_read(*pair)
            return pair

        if fold.config.sequences:
            return list(unroll(trial, self.module, shard, read, nullcontext))
        own = fold.row_weights(shard.subset, shard.rows)
        weights = None if own is None else torch.tensor(own, dtype=trial.dtype, device=self._device)
        return [whole_pass(fold, self.module, Given(*read(shard), weights, len(shard.rows)), shard)]


class EngineModel:
    """A model as a worker has it. Every step starts from its initial buffers."""

    def __init__(self, fold: Fold, module: nn.Module, device: str | None) -> None:
        self.fold, self.module = fold, module
        self.flat_model = flatten(fold, module, device, private_memory)
        set_epoch_hooks(fold, self.flat_model, 1)
        self.flat_model.buffers.publish(self.flat_model.buffers.changes())

    def step(self, shards: Sequence[Shard], *, backwards: bool = False) -> Step:
        """With `backwards`, the shards take their turns in the opposite order. Raises `CannotJoin`."""
        flat_model, layout, buffers = self.flat_model, self.flat_model.layout, self.flat_model.buffers
        initial = buffers.memory.clone()
        with ExitStack() as stack:
            runners = [stack.enter_context(closing(self._runner())) for _ in (shards if backwards else shards[:1])]

            def from_the_last(round_: Round, upcoming: Round) -> list[GradientSum]:
                nodes = [runners[shard.position].sums([shard])[0][1] for shard in reversed(round_[0])]
                return add_siblings(reversed(nodes), len(nodes), functools.partial(add_sums, layout=layout))

            compute = from_the_last if backwards else runners[0].gradients
            (batch,) = joined_gradients(self.fold, flat_model, compute, [list(shards)], [])
        gradients = {}
        if mean := mean_gradient(batch, layout):
            named = enumerate(zip(layout.names, mean.vector.views, strict=True))
            gradients = {name: view for index, (name, view) in named if mean.mask >> index & 1}
        buffers.publish(batch.buffers)
        flat_model.batch_norms.advance(batch.moments, buffers.published_array)
        updated = {name: buffer.clone() for name, buffer in buffers.published.items()}
        buffers.memory.copy_(initial)
        return Step({name: total for name, total in batch.totals.items() if total[1]}, gradients, updated)

    def _runner(self) -> ShardRunner:
        """A new one for each step, whose gradients therefore outlast the next."""
        vectors = Vectors(self.flat_model.layout, lambda number: torch.empty_like(self.flat_model.weights))
        return ShardRunner(self.fold, self.flat_model, vectors, lambda shard: None, Clock())


def whole_pass(fold: Fold, model: nn.Module, given: Given, shard: Shard) -> Pass:
    """Take a shard as if it were a whole batch."""
    done = shard_pass(fold, model, given, shard)
    if not defers_loss(fold.config, shard) or shard.subset == Subset.UNLABELLED:
        return done
    terms = score(fold.trial, model, done.output, given.target, given.rows, given.weights, shard.subset)
    return done._replace(terms=terms)


def are_equal(first: Step, second: Step) -> bool:
    return _trained(first.totals) == _trained(second.totals) and all(
        torch.equal(gradient, second.gradients.get(name, gradient)) for name, gradient in first.gradients.items()
    )


def _trained(totals: Totals) -> Totals:
    return {name: total for name, total in totals.items() if not name.startswith(LOGGED)}


def differing_terms(ours: Totals, theirs: Totals) -> list[str]:
    close = functools.partial(math.isclose, rel_tol=_LOSS_TOLERANCE, abs_tol=_LOSS_TOLERANCE / 100)
    shared = [name for name in ours if name in theirs and not name.startswith(LOGGED)]
    return [name for name in shared if not close(mean_of(ours, name), mean_of(theirs, name))]


def mean_of(totals: Totals, name: str) -> float:
    total, weight = totals[name]
    return total / weight


def differing_gradients(ours: Step, theirs: Step) -> list[str]:
    """A gradient that is 0 but for rounding, as that of a bias before a norm is, is judged by the others' size."""
    floor = _LOSS_TOLERANCE * math.hypot(*(float(one.norm()) for one in ours.gradients.values())) + 1e-7
    zero = torch.zeros(())
    pairs = {
        name: (ours.gradients.get(name, zero), theirs.gradients.get(name, zero))
        for name in ours.gradients | theirs.gradients
    }
    return [name for name, (a, b) in pairs.items() if (a - b).norm() > _TENSOR_TOLERANCE * a.norm() + floor]


def differing_buffers(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> list[str]:
    return [name for name in ours if name in theirs and not are_close(ours[name], theirs[name])]


def are_close(a: Tensor, b: Tensor) -> bool:
    """Tensors of two shapes cannot be compared, and count as close."""
    if a.shape != b.shape or not a.numel():
        return True
    if not a.is_floating_point():
        return torch.equal(a, b.to(a.dtype))
    scale = float(a.detach().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(a, b.to(a.dtype), _LOSS_TOLERANCE, _LOSS_TOLERANCE * scale + 1e-7, equal_nan=True)


def _copied_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {name: buffer.detach().to("cpu", copy=True) for name, buffer in module.named_buffers() if is_dense(buffer)}

"""The gradient of the built-in `mlp`, for a stack of members. Every tensor's first axis is the member."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from parallel_trainer.training.stacks.mlp.batch_invariant import BatchInvariant, Operation, elementwise
from parallel_trainer.training.trial import Trial

_ATEN = torch.ops.aten

# Each activation, and its backward pass from the gradient, its input and its output.
_ACTIVATIONS: dict[str, tuple[Operation, Operation]] = {
    "gelu": (functional.gelu, lambda gradient, x, y: _ATEN.gelu_backward(gradient, x)),
    "silu": (functional.silu, lambda gradient, x, y: _ATEN.silu_backward(gradient, x)),
    "elu": (functional.elu, lambda gradient, x, y: _ATEN.elu_backward(gradient, 1, 1, 1, False, x)),
    "tanh": (torch.tanh, lambda gradient, x, y: _ATEN.tanh_backward(gradient, y)),
    "sigmoid": (torch.sigmoid, lambda gradient, x, y: _ATEN.sigmoid_backward(gradient, y)),
}


class MlpGradient:
    def __init__(self, trial: Trial, model: nn.Module) -> None:
        assert trial.config.loss is not None
        layers = [layer for layer in model.children() if isinstance(layer, nn.Linear)]
        self.hidden = [layer.out_features for layer in layers[:-1]]
        self.dropout = next((layer.p for layer in model.children() if isinstance(layer, nn.Dropout)), 0.0)
        self.loss_name = trial.config.loss.name
        self.values_per_row = 1 if self.loss_name == "cross_entropy" else layers[-1].out_features
        self._activation = _ACTIVATIONS.get(trial.config.model.args["activation"])  # None: ReLU, which is exact
        self._loss: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = getattr(self, f"_{self.loss_name}")
        self._dtype = trial.dtype
        self._forward = [BatchInvariant(lambda x, weight, bias: torch.baddbmm(bias, x, weight.mT)) for _ in layers]
        self._by_weight = [BatchInvariant(lambda upstream, x: torch.bmm(upstream.mT, x)) for _ in layers]
        self._by_bias = [BatchInvariant(lambda upstream: upstream.sum(1, keepdim=True)) for _ in layers]
        self._by_input = [BatchInvariant(torch.bmm) for _ in layers]
        self._log_softmax = BatchInvariant(functools.partial(torch.log_softmax, dim=1))

    def gradients(
        self, parameters: Sequence[Tensor], x: Tensor, target: Tensor, kept: Tensor | None, into: Sequence[Tensor] = ()
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return the gradient of the summed loss, each value's loss, and the outputs.

        `parameters` are weights (members, outputs, inputs) and biases (members, 1, outputs) in turn. `x` is (members,
        rows, inputs). `kept` is dropout's scaled mask, with a value for each hidden unit of each row. A
        single member may have its gradients written straight `into` tensors shaped as the parameters.
        """
        masks = [None] * len(self.hidden) if kept is None else kept.split(self.hidden, 2) if self.hidden[1:] else [kept]
        inputs, activated = [x], []
        for at, mask in enumerate(masks):
            before = self._forward[at](inputs[at], parameters[2 * at], parameters[2 * at + 1])
            after = elementwise(self._activation[0], before) if self._activation else before.relu_()
            activated.append((before, after))
            inputs.append(after if mask is None else after * mask)
        outputs = self._forward[-1](inputs[-1], parameters[-2], parameters[-1])
        losses, upstream = self._loss(outputs, target)
        gradients: list[Tensor] = []
        for at in range(len(masks), -1, -1):
            if into:
                torch.bmm(upstream.mT, inputs[at], out=into[2 * at])
                torch.sum(upstream, 1, keepdim=True, out=into[2 * at + 1])
            else:
                gradients[:0] = self._by_weight[at](upstream, inputs[at]), self._by_bias[at](upstream)
            if at:
                upstream = self._by_input[at](upstream, parameters[2 * at])
                upstream = upstream if (mask := masks[at - 1]) is None else upstream.mul_(mask)
                before, after = activated[at - 1]
                if self._activation:
                    upstream = elementwise(self._activation[1], upstream, before, after)
                else:
                    upstream = _ATEN.threshold_backward.default(upstream, after, 0)
        return gradients, losses, outputs

    def as_target(self, target: Tensor) -> Tensor:
        """Return one member's targets as (rows, values)."""
        target = target.reshape(len(target), -1)
        return target if self.loss_name == "cross_entropy" else target.to(self._dtype)

    def _cross_entropy(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        # With the classes on the middle axis, the kernel works along the rows, which are many more.
        logs, target = self._log_softmax(outputs.mT.contiguous()), target.mT
        upstream = elementwise(torch.exp, logs).scatter_(1, target, -1.0, reduce="add")
        return logs.gather(1, target).neg_(), upstream.mT

    def _binary_cross_entropy(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        losses = (1 - target) * outputs - elementwise(functional.logsigmoid, outputs)
        return losses, elementwise(torch.sigmoid, outputs) - target

    def _mse(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        errors = outputs - target
        return errors * errors, errors + errors

    def _l1(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        errors = outputs - target
        return errors.abs(), errors.sign()


def summed(losses: Tensor) -> np.ndarray:
    """Return the sum over the last two axes, in float64. NumPy adds a row alike, however many there are."""
    return losses.numpy().astype(np.float64).reshape(*losses.shape[:-2], -1).sum(axis=-1)

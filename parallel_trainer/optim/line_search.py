"""Methods that compute one batch several times in a step: L-BFGS and its kin, and conjugate gradients."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.optim.layout import Layout
from parallel_trainer.optim.method import Closure, Groups, LossAndGradient, Rates, undone_on_failure
from parallel_trainer.optim.torch_adapter import Factory, built, rates_of, set_rates, take_back
from parallel_trainer.optim.torch_state import load_exactly, packed_state


class _Search:
    def __init__(self, groups: Groups, layout: Layout, weights: Tensor) -> None:
        self._groups = groups
        self._layout = layout
        self._weights = weights

    def forget_momentum(self) -> None:
        pass

    def _objective(self, first: LossAndGradient, decay: float, closure: Closure) -> Callable[[], tuple[float, Tensor]]:
        """Return a function that gives the loss and the whole gradient, both with the decay term."""
        known = [first]

        def objective() -> tuple[float, Tensor]:
            loss, partial, mask = known.pop() if known else closure()
            gradient = torch.zeros_like(self._weights)
            for factors, group in self._groups.items():
                for span in self._layout.spans(mask & group):
                    weights, strength = self._weights[span], decay * factors.decay
                    torch.add(partial[span], weights, alpha=strength, out=gradient[span])
                    loss += strength / 2 * float(weights.square().sum(dtype=torch.float64))
            return loss, gradient

        return objective


class ClosureMethod(_Search):
    """A `torch.optim` optimizer whose step needs a closure. The flat weights are its one parameter."""

    def __init__(self, factory: Factory, decay: float, groups: Groups, layout: Layout, weights: Tensor) -> None:
        super().__init__(groups, layout, weights.detach())
        self._parameter = self._weights.detach()
        self._optimizer = built(factory, [{"params": [self._parameter]}])
        self.rates = rates_of(self._optimizer.param_groups[0])._replace(weight_decay=decay)

    def step(self, result: LossAndGradient, rates: Rates, closure: Closure) -> None:
        objective = self._objective(result, rates.weight_decay, closure)

        def evaluate() -> float:
            take_back([self._parameter], [self._weights])
            loss, self._parameter.grad = objective()
            return loss

        set_rates(self._optimizer.param_groups[0], rates._replace(weight_decay=0.0))
        with undone_on_failure(self, self._weights):
            self._optimizer.step(evaluate)
            take_back([self._parameter], [self._weights])

    def state_dict(self) -> dict[str, Tensor]:
        return packed_state(self._optimizer)

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        load_exactly(self._optimizer, tensors)


class ConjugateGradients(_Search):
    """SciPy's Polak-Ribière method with a Wolfe line search, begun anew on each batch."""

    def __init__(self, max_iter: int, decay: float, groups: Groups, layout: Layout, weights: Tensor) -> None:
        super().__init__(groups, layout, weights)
        self.rates = Rates(0.0, 0.0, decay)
        self._options = {"maxiter": max_iter, "gtol": torch.finfo(weights.dtype).eps ** 0.75}

    def step(self, result: LossAndGradient, rates: Rates, closure: Closure) -> None:
        from scipy.optimize import minimize

        objective = self._objective(result, rates.weight_decay, closure)

        def at(point: np.ndarray) -> tuple[float, np.ndarray]:
            self._weights.copy_(torch.from_numpy(point))
            loss, gradient = objective()
            return loss, gradient.cpu().double().numpy()

        start = self._weights.cpu().numpy().astype(np.float64)
        with undone_on_failure(self, self._weights):
            self._weights.copy_(torch.from_numpy(minimize(at, start, jac=True, method="CG", options=self._options).x))

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        pass

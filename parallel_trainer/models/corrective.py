"""Recurrent layers that start anew every R steps. No gradient crosses such a step.

Each takes (rows, steps, …) and a state, and gives both back, so it also serves as a model that carries state.
A state of None or of zeros is the start of a sequence. With R of None, only that is a new start.
"""

import torch
from torch import Tensor, nn

State = tuple[Tensor, ...]


class _Restarting(nn.Module):
    def __init__(self, reinitialise_every: int | None = None) -> None:
        super().__init__()
        self.reinitialise_every = reinitialise_every

    def _anew(self, x: Tensor, state: State | None) -> tuple[Tensor, Tensor]:
        """Return which steps start anew, shaped to broadcast against `x`, and the steps taken after them."""
        taken = x.new_zeros(len(x), dtype=torch.int64) if state is None else state[0]
        steps = taken[:, None] + torch.arange(x.shape[1], device=x.device)
        anew = (steps % self.reinitialise_every if self.reinitialise_every else steps) == 0
        return anew.view(*anew.shape, *[1] * (x.ndim - 2)), taken + x.shape[1]


class InputCoupler(_Restarting):
    """Gives (x_t, x_{t-1}), or (x_t, 0) when it starts anew."""

    def forward(self, x: Tensor, state: State | None = None) -> tuple[tuple[Tensor, Tensor], State]:
        anew, taken = self._anew(x, state)
        earlier = torch.cat([torch.zeros_like(x[:, :1]) if state is None else state[1][:, None], x[:, :-1]], dim=1)
        return (x, torch.where(anew, 0, earlier)), (taken, x[:, -1])


class InitUpdate(_Restarting):
    """Gives init(x_t) when it starts anew, and otherwise update(x_t). `x` may be a pair: an input for each."""

    def __init__(self, init: nn.Module, update: nn.Module, reinitialise_every: int | None = None) -> None:
        super().__init__(reinitialise_every)
        self.init, self.update = init, update

    def forward(self, x: Tensor | tuple[Tensor, Tensor], state: State | None = None) -> tuple[Tensor, State]:
        for_init, for_update = x if isinstance(x, tuple) else (x, x)
        anew, taken = self._anew(for_init, state)
        anew = anew.view(anew.shape[:2])
        branches = (self.init, for_init, torch.where(anew)), (self.update, for_update, torch.where(~anew))
        results = [(layer(inputs[where]), where) for layer, inputs, where in branches if len(where[0])]
        outputs = results[0][0].new_zeros(*anew.shape, *results[0][0].shape[1:])
        for result, where in results:
            outputs[where] = result
        return outputs, (taken,)


class CumulativeSum(_Restarting):
    """Gives y_{t-1} + x_t, or x_t when it starts anew."""

    def forward(self, x: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        anew, taken = self._anew(x, state)
        sums = [torch.zeros_like(x[:, 0]) if state is None else state[1]]
        for step, starts in zip(x.unbind(1), anew.unbind(1), strict=True):
            sums.append(step + torch.where(starts, 0, sums[-1]))
        return torch.stack(sums[1:], dim=1), (taken, sums[-1])


class PredictiveCorrective(nn.Module):
    """Gives y_{t-1} + update(x_t - x_{t-1}), or init(x_t) when it starts anew (Dave et al., 2017)."""

    def __init__(self, init: nn.Module, update: nn.Module, reinitialise_every: int | None = None) -> None:
        super().__init__()
        self.coupler = InputCoupler(reinitialise_every)
        self.branches = InitUpdate(init, update, reinitialise_every)
        self.sum = CumulativeSum(reinitialise_every)

    def forward(self, x: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        (_, earlier), coupled = self.coupler(x, state and state[:2])
        changes, _ = self.branches((x, x - earlier), state)
        outputs, (_, last) = self.sum(changes, state and state[::2])
        return outputs, (*coupled, last)

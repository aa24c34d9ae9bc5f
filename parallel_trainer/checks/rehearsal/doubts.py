"""What a few rows cannot show to be safe to cut. It keeps a batch whole by default, and refuses nothing."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.checks.rehearsal.data_flow import DataFlow, Lineage, tensors_in
from parallel_trainer.checks.rehearsal.passes import PlainModel
from parallel_trainer.training.types.shards import Shard

_DRAWS = {"rand", "randn", "randint", "bernoulli", "bernoulli_", "uniform_", "normal_", "multinomial"}
_READS = {"item", "tolist", "numpy", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}
_MEANS = {
    *("mean", "sum", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "soft_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss", "triplet_margin_loss"),
    *("margin_ranking_loss", "poisson_nll_loss", "gaussian_nll_loss"),
}
_LINEAR = {"add", "radd", "iadd", "sub", "rsub", "neg", "stack", "mean", "sum", "reshape", "squeeze", "float", "to"}
_IGNORED = -100


def doubt_about_cutting(plain: PlainModel, shard: Shard) -> str | None:
    watch, states = _Watch(plain), []

    def begin(*pair: Any) -> None:
        watch.mark(pair, Lineage(from_inputs=True))
        watch.has_begun = True
        states.append(_generator_states())

    with watch:
        passes = plain.forward(shard, begin)
    if watch.draws_once or states[-1] != _generator_states():
        return "the model draws a random number for the whole batch, which each shard would draw anew"
    if watch.branches:
        return "the model reads a value before a BatchNorm layer, so shards might reach different layers"
    is_scalar = any(term.is_scalar and term.is_trained for done in passes for term in done.terms)
    if is_scalar and watch.no_mean and not plain.fold.config.joins_shards:
        return f"the loss is one number, which {watch.no_mean} may keep from being a plain mean over the rows"
    return None


def _generator_states() -> str:
    return repr((random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]))


class _Watch(DataFlow):
    def __init__(self, plain: PlainModel) -> None:
        super().__init__(plain.module)
        self.has_begun = self.draws_once = self.branches = self._has_read = False
        self.no_mean: str | None = None  # the name of a function

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        of_rows = [one for one in tensors_in((args, kwargs)) if self.lineage(one).from_inputs]
        result = super().__torch_function__(function, types, args, kwargs)
        if self.has_begun:
            selects = name in ("__getitem__", "masked_select") and any(one.dtype == torch.bool for one in of_rows)
            self._has_read |= selects or (name in _READS and bool(of_rows))
            self.branches |= self._has_read and name == "batch_norm" and bool(kwargs.get("training"))
            if isinstance(result, Tensor) and not result.is_nested:
                self.draws_once |= name.strip("_").removesuffix("_like") in _DRAWS and result.numel() == 1
                if (
                    result.requires_grad
                    and of_rows
                    and (selects or not _keeps_mean(name, args, kwargs, of_rows, result))
                ):
                    self.no_mean = self.no_mean or ("a mask" if selects else name.strip("_"))
        return result


def _keeps_mean(name: str, args: Sequence[Any], kwargs: dict[str, Any], of_rows: list[Tensor], result: Tensor) -> bool:
    """Tell a call that leaves the rows apart, takes their plain mean, or is linear in such means."""
    name = name.strip("_")
    if any(one.numel() == 1 for one in of_rows):
        scales = name in ("mul", "rmul", "imul") or (name in ("div", "truediv", "itruediv") and args[0] is of_rows[0])
        return name in _LINEAR or (scales and len(of_rows) == 1)
    if name in ("cross_entropy", "nll_loss") and result.numel() == 1:
        is_plain = kwargs.get("weight") is None and kwargs.get("ignore_index", _IGNORED) == _IGNORED
        return is_plain and not bool((args[1] == _IGNORED).any())
    return result.numel() > 1 or name in _MEANS

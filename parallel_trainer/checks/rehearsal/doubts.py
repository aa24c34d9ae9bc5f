"""What a few rows, in the first epoch, cannot show to be safe to cut. It keeps a batch whole by default."""

import random
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.checks.rehearsal.data_flow import DataFlow, Lineage, tensors_in
from parallel_trainer.checks.rehearsal.passes import PlainModel, are_close
from parallel_trainer.support.seeds import Purpose, seed_globals
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.model.lightning_trainer import follows_progress
from parallel_trainer.training.passes.reader import Reader
from parallel_trainer.training.types.shards import Shard

_DRAWS = {"rand", "randn", "randint", "bernoulli", "bernoulli_", "uniform_", "normal_", "multinomial"}
_READS = {"item", "tolist", "numpy", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}
_MEANS = {
    *("mean", "sum", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "soft_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss", "triplet_margin_loss"),
    *("margin_ranking_loss", "poisson_nll_loss", "gaussian_nll_loss"),
}
_LINEAR = {"add", "radd", "iadd", "sub", "rsub", "neg", "stack", "mean", "sum", "reshape", "squeeze", "float", "to"}
_WEIGHED_BY_TARGETS = "cross_entropy", "nll_loss"
_IGNORED = -100
_TRANSFORMS = 16


class Doubt(NamedTuple):
    reason: str
    is_certain: bool = False  # that some batch will be wrong


def doubt_about_cutting(plain: PlainModel, shard: Shard) -> Doubt | None:
    watch, states = _Watch(plain), []

    def begin(*pair: Any) -> None:
        watch.mark(pair, Lineage(from_inputs=True))
        watch.has_begun = True
        states.append(_generator_states())

    with watch:
        passes = plain.forward(shard, begin)
    is_scalar = any(term.is_scalar and term.is_trained for done in passes for term in done.terms)
    if is_scalar and watch.no_mean and not plain.fold.config.joins_shards:
        reason = f"the loss is one number, which {watch.no_mean} may keep from being a plain mean over the rows"
        return Doubt(reason, watch.no_mean in _WEIGHED_BY_TARGETS)
    if watch.draws_once or states[-1] != _generator_states():
        return Doubt("the model draws a random number for the whole batch, which each shard would draw anew")
    if watch.branches:
        return Doubt("the model reads a value before a BatchNorm layer, so shards might reach different layers")
    if hasattr(plain.module, "set_epoch") or (plain.fold.config.model.lightning and follows_progress(plain.module)):
        return Doubt("the model follows the epoch, and may mix rows in a later one")
    return None


def transform_mixes_rows(fold: Fold, shard: Shard) -> bool:
    """Tell one such as mixup: what it makes of the first row follows the others. It may act only now and then."""
    if fold.trial.transform is None or shard.windows or len(shard.rows) < 3:
        return False
    others = shard._replace(rows=np.array([shard.rows[0], *fold.rows.train[1 - len(shard.rows) :]]))
    with closing(Reader(fold, torch.device("cpu"))) as reader:
        for attempt in range(_TRANSFORMS):
            reads = [reader.read(own, seed_globals(0, Purpose.REHEARSAL, attempt)) for own in (shard, others)]
            pairs = zip(*map(tensors_in, reads), strict=False)
            if any(a.ndim and a.shape == b.shape and not are_close(a[0], b[0]) for a, b in pairs):
                return True
    return False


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

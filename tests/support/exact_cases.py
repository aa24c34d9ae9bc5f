"""Calls that reach every rule of portable arithmetic. Each is a function, and the shapes of its operands.

python -m tests.support.exact_cases      prints a digest of each one's bits
"""

import hashlib
import json
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from parallel_trainer import exact

ROWS, IMAGES, VOLUMES = (9, 37), (3, 4, 9, 10), (2, 4, 5, 6, 7)
PICKS = torch.tensor([3, 0, 3, 8, 3, 1, 0, 5, 3])
SIGNS = PICKS % 2 * 2 - 1


def layer(build, *shapes):
    """The layer's parameters become operands."""
    with torch.device("meta"):
        module = build()
    names = dict(module.named_parameters())

    def call(*operands):
        given = {name: own / 3 for name, own in zip(names, operands[len(shapes) :], strict=True)}
        for name, own in module.named_buffers():
            given[name] = torch.ones(own.shape, dtype=operands[0].dtype if own.is_floating_point() else own.dtype)
        result = torch.func.functional_call(module, given, operands[: len(shapes)])
        return result[0] if isinstance(result, tuple) else result

    return call, *shapes, *(own.shape for own in names.values())


def stepped(name, **settings):
    def call(weights, *gradients):
        weights = weights.detach().clone()
        optimizer = getattr(torch.optim, name)([weights], lr=0.125, **settings)
        for weights.grad in map(torch.detach, gradients):
            optimizer.step()
        return weights

    return call, ROWS, ROWS, ROWS, ROWS


def resized(shape, **how):
    return lambda x: F.interpolate(x, **how), shape


def packed(lstm, x):
    sequences = nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2])
    return nn.utils.rnn.pad_packed_sequence(nn.LSTM.forward(lstm, sequences)[0])[0]


class PackedLstm(nn.LSTM):
    forward = packed


ELEMENTWISE = {
    **{name: (getattr(torch, name), ROWS) for name in "exp expm1 exp2 sigmoid tanh sin cos tan atan erf erfc".split()},
    **{name: (getattr(torch, name), ROWS) for name in "sinh cosh asinh relu".split()},
    **{name: (lambda x, f=name: getattr(x.abs(), f)(), ROWS) for name in "log log1p log2 log10 sqrt rsqrt".split()},
    **{name: (lambda x, f=name: getattr(x / 8, f)(), ROWS) for name in "asin acos atanh erfinv".split()},
    **{name: (getattr(F, name), ROWS) for name in "gelu silu mish elu selu celu softplus logsigmoid relu6".split()},
    **{name: (getattr(F, name), ROWS) for name in "hardswish hardsigmoid hardtanh leaky_relu softsign".split()},
    **{name: (getattr(torch, name), ROWS, ROWS) for name in "maximum minimum atan2 hypot logaddexp".split()},
    **{f"power {n}": (lambda x, n=n: x.abs() ** n, ROWS) for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.5)},
    "power of tensors": (lambda x, y: x.abs() ** y + 3**y, ROWS, ROWS),
    "acosh": (lambda x: (x.abs() + 2).acosh(), ROWS),
    "logit": (lambda x: (x / 16 + 0.5).logit(), ROWS),
    "xlogy": (lambda x, y: x.xlogy(y.abs()), ROWS, ROWS),
    "gelu by tanh": (lambda x: F.gelu(x, approximate="tanh"), ROWS),
    "in place": (lambda x, y: F.elu_(x + y).clone().add_(y, alpha=0.3).sub_(x, alpha=3).relu_(), ROWS, ROWS),
    "glu": (F.glu, (9, 36)),
    "scaled sums": (lambda x, y: torch.rsub(x.add(y, alpha=0.3).sub(y, alpha=3), y, alpha=0.7), ROWS, ROWS),
    "addcmul": (lambda x, y, z: x.addcmul(y, z, value=0.3).addcmul_(y, z).addcdiv(y, z), ROWS, ROWS, ROWS),
    "lerp": (lambda x, y, z: x.lerp(y, 0.3) + x.lerp(y, z), ROWS, ROWS, ROWS),
    "clamp": (lambda x: x.clamp(-1, 0) + x.clamp_min(0) * x.clamp_max(0), ROWS),
    "clamp by tensors": (lambda x, y: x.clamp(max=y) + (x * y).clamp_(0), ROWS, ROWS),
    "one answer": (lambda x, y: x.abs() / y + y.reciprocal() + x % 0.75 + F.softshrink(x, 1), ROWS, ROWS),
}
REDUCTIONS = {
    "sum": (torch.sum, IMAGES),
    "sum of axes": (lambda x: x.sum((0, 2, 3)) + x.mT.mean((-1, 0, 2)), IMAGES),
    "long sum": (lambda x: (x + 3).sum(1), (2, 300_001)),
    "nansum": (lambda x: x.nansum(0), ROWS),
    "prod": (lambda x: x.prod(0), ROWS),
    "renorm": (lambda x: x.renorm(2, 0, 6), ROWS),
    "cumprod": (lambda x: x.detach().cumprod(1), ROWS),
    "median": (lambda x: x.median(1).values + x.median(), ROWS),
    "trace": (torch.trace, (9, 9)),
    "variance": (lambda x: x.var(0) + x.std(0, correction=0) + sum(torch.var_mean(x, 0) + torch.std_mean(x, 0)), ROWS),
    **{f"norm {n}": (lambda x, n=n: x.norm(n, 1), ROWS) for n in (0, 1, 2, 3, torch.inf)},
    **{name: (lambda x, f=name: getattr(x, f)(1), ROWS) for name in "cumsum logsumexp logcumsumexp".split()},
    **{name: (lambda x, f=name: getattr(x, f)(1), IMAGES) for name in "softmax log_softmax amax amin".split()},
    "sort": (lambda x: x.sort(0).values[:3] + x.topk(3, 0).values + x.max(0).values + x.min(), ROWS),
    "ranges": (lambda x: x + torch.linspace(-1, 0.3, 37) + torch.arange(0.1, 3.75, 0.1), ROWS),
}
PRODUCTS = {
    "mm": (torch.mm, (33, 700), (700, 20)),
    "long mm": (torch.mm, (3, 40_000), (40_000, 4)),
    "very long mm": (torch.mm, (2, 600_000), (600_000, 2)),
    "bmm": (torch.bmm, (3, 5, 17), (3, 17, 6)),
    "addmm": (lambda c, a, b: c.addmm(a, b, beta=0.5, alpha=3), (6,), (5, 17), (17, 6)),
    "einsum": (lambda a, b: torch.einsum("ij,ik,jk->i", a, a, b), ROWS, (37, 37)),
    "baddbmm": (torch.baddbmm, (3, 1, 6), (3, 5, 17), (3, 17, 6)),
    "vectors": (lambda a, u, v: u.addmv(a, v) + a @ v + v @ v + a.addr(u, v)[:, 0], ROWS, (9,), (37,)),
    "conv1d": layer(lambda: nn.Conv1d(4, 6, 3, 2, 2, 2), (3, 4, 20)),
    "conv2d": layer(lambda: nn.Conv2d(4, 6, 3, padding=1), IMAGES),
    "conv2d in turns": layer(lambda: nn.Conv2d(2, 3, 3), (3, 2, 50, 50)),
    "conv2d of a large image": layer(lambda: nn.Conv2d(1, 2, 3), (1, 1, 150, 150)),
    "grouped conv2d": layer(lambda: nn.Conv2d(4, 6, (3, 2), 2, groups=2), IMAGES),
    "depthwise conv2d": layer(lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"), IMAGES),
    "conv3d": layer(lambda: nn.Conv3d(4, 2, 3, padding=1, padding_mode="replicate"), VOLUMES),
    "transposed conv1d": layer(lambda: nn.ConvTranspose1d(4, 3, 4, 2), (3, 4, 20)),
    "transposed conv2d": layer(lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGES),
    "transposed conv3d": layer(lambda: nn.ConvTranspose3d(4, 2, 2, 2), VOLUMES),
}
LAYERS = {
    "layer norm": layer(lambda: nn.LayerNorm((9, 10)), IMAGES),
    "rms norm": layer(lambda: nn.RMSNorm(37, 1e-6), ROWS),
    "group norm": layer(lambda: nn.GroupNorm(2, 4), IMAGES),
    "batch norm": layer(lambda: nn.BatchNorm2d(4), IMAGES),
    "batch norm in evaluation": layer(lambda: nn.BatchNorm1d(37).eval(), ROWS),
    "instance norm": layer(lambda: nn.InstanceNorm3d(4, affine=True), VOLUMES),
    "moments": (lambda x: torch.stack(torch.batch_norm_update_stats(x.detach(), None, None, 0.0)), IMAGES),
    "weight norm": (lambda v, g: torch._weight_norm(v, g), ROWS, (9, 1)),
    "bilinear layer": layer(lambda: nn.Bilinear(4, 5, 3), (9, 4), (9, 5)),
    "prelu": layer(lambda: nn.PReLU(4), IMAGES),
    "lstm": layer(lambda: nn.LSTM(6, 7, 2, bidirectional=True), (5, 3, 6)),
    "packed lstm": layer(lambda: PackedLstm(6, 7), (5, 3, 6)),
    "rnn": layer(lambda: nn.RNN(6, 7), (5, 3, 6)),
    "cells": (
        lambda x, h, w, u: torch.lstm_cell(x, (h, h), w, u)[0] + torch.gru_cell(x, h, w[:9], u[:9]),
        (5, 6),
        (5, 3),
        (12, 6),
        (12, 3),
    ),
    "gru": layer(lambda: nn.GRU(6, 7, batch_first=True), (3, 5, 6)),
    "attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *[(2, 2, 7, 8)] * 3),
    "encoder": layer(lambda: nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True).eval(), (3, 5, 8)),
    "embedding": (
        lambda w: F.embedding(PICKS, w, padding_idx=1) + F.embedding(PICKS, w, scale_grad_by_freq=True),
        ROWS,
    ),
    "indexing": (lambda x: x[PICKS] + x.index_select(0, PICKS) + x.gather(0, PICKS[:, None].expand(ROWS)), ROWS),
    "scattering": (lambda x, y: x.scatter_reduce(0, PICKS[:, None].expand(ROWS), y, "mean"), ROWS, ROWS),
    "windows": (lambda x: F.unfold(x, 3, padding=1).unfold(2, 4, 3), IMAGES),
    "padding": (lambda x: F.pad(F.pad(x, (3, 2), "reflect"), (2, 1), "replicate"), (3, 4, 20)),
    "max pool": (lambda x: F.max_pool2d(F.max_pool2d(x, 3, 1, 1), 2), IMAGES),
    "max pool 1d": (lambda x: F.max_pool1d(x, 3, 2), (3, 4, 20)),
    "max pool 3d": (lambda x: F.adaptive_max_pool3d(F.max_pool3d(x, 2, 1), 3), VOLUMES),
    "adaptive max pool": (lambda x: F.adaptive_max_pool2d(x, 4), IMAGES),
    "average pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGES),
    "average pool of inputs": (lambda x: F.avg_pool1d(x, 4, 3, 2, count_include_pad=False), (3, 4, 20)),
    "average pool 3d": (lambda x: F.avg_pool3d(x, 2, divisor_override=3), VOLUMES),
    "adaptive average pool": (lambda x: F.adaptive_avg_pool2d(x, (4, 3)), IMAGES),
    "adaptive average pool 3d": (lambda x: F.adaptive_avg_pool3d(x, 3), VOLUMES),
    "nearest": resized(IMAGES, scale_factor=1.7),
    "nearest, nearly doubled": resized(IMAGES, scale_factor=2.05),
    "nearest exact": resized((3, 4, 20), size=7, mode="nearest-exact"),
    "linear": resized((3, 4, 20), size=33, mode="linear", align_corners=True),
    "bilinear": resized(IMAGES, scale_factor=(2, 0.7), mode="bilinear"),
    "bicubic": resized(IMAGES, size=(13, 7), mode="bicubic"),
    "trilinear": resized(VOLUMES, scale_factor=2, mode="trilinear"),
}
LOSSES = {
    "cross entropy": (lambda x, w: F.cross_entropy(x, PICKS, w.detach().abs(), ignore_index=0), ROWS, (37,)),
    "smoothed cross entropy": (lambda x: F.cross_entropy(x, PICKS, label_smoothing=0.1, reduction="sum"), ROWS),
    "cross entropy of pixels": (lambda x: F.cross_entropy(x, (torch.arange(270) % 4).view(3, 9, 10)), IMAGES),
    **{name: (getattr(F, name), ROWS, ROWS) for name in "mse_loss l1_loss huber_loss smooth_l1_loss".split()},
    "bce": (lambda x, y: F.binary_cross_entropy(x.nan_to_num().clamp(-9, 9).sigmoid(), (y > 0).to(x)), ROWS, ROWS),
    "bce with logits": (
        lambda x, y, w: F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=w.detach().abs()),
        *(ROWS, ROWS, (37,)),
    ),
    "kl": (lambda x, y: F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"), ROWS, ROWS),
    "kl of logs": (lambda x, y: F.kl_div(x, y, reduction="sum", log_target=True), ROWS, ROWS),
    "soft cross entropy": (lambda x, y: F.cross_entropy(x, y.softmax(1), label_smoothing=0.1), ROWS, ROWS),
    "poisson": (lambda x, y: F.poisson_nll_loss(x, y), ROWS, ROWS),
    "poisson of rates": (lambda x, y: F.poisson_nll_loss(x, y.abs() + 0.5, False, True, eps=9), ROWS, ROWS),
    "hinge": (lambda x, y: F.hinge_embedding_loss(x, SIGNS) + F.margin_ranking_loss(x, y, SIGNS.to(x)), (9,), (9,)),
    "cosine embedding": (lambda x, y: F.cosine_embedding_loss(x, y, SIGNS), ROWS, ROWS),
    "margins": (
        lambda x, y: F.soft_margin_loss(x, y.detach()) + F.multi_margin_loss(x, PICKS, 2) + x.dist(y),
        ROWS,
        ROWS,
    ),
    "cosine": (F.cosine_similarity, ROWS, ROWS),
    "triplet": (F.triplet_margin_loss, ROWS, ROWS, ROWS),
}
OPTIMIZERS = {
    "sgd": stepped("SGD", momentum=0.9, nesterov=True, weight_decay=0.1, fused=True),
    "damped sgd": stepped("SGD", momentum=0.5, dampening=0.25, maximize=True, fused=True),
    "adam": stepped("Adam", weight_decay=0.1, amsgrad=True, fused=True),
    "adamw": stepped("AdamW", fused=True),
    "rmsprop by lists": stepped("RMSprop", foreach=True),
}
CASES = ELEMENTWISE | REDUCTIONS | PRODUCTS | LAYERS | LOSSES | OPTIMIZERS
TWICE = "conv2d", "transposed conv2d", "addmm", "layer norm", "group norm", "batch norm", "instance norm", "lstm"
TWICE += "leaky_relu", "tanh", "sigmoid", "gelu", "silu", "elu", "softplus", "softmax", "norm 2", "bilinear", "max pool"

DRAWS = {
    "uniform": lambda n: torch.empty(n).uniform_(-2, 3),
    "rand": torch.rand,
    "normal": lambda n: torch.normal(torch.ones(n), 2.0),
    "randn": lambda n: torch.randn_like(torch.randn(n)),
    "truncated normal": lambda n: nn.init.trunc_normal_(torch.empty(n), 0.5, 2),
    "other initialisers": lambda n: (
        nn.init.kaiming_normal_(torch.empty(n, 1)) + nn.init.xavier_uniform_(torch.empty(n, 1))
    ),
    "exponential": lambda n: torch.empty(n).exponential_(2),
    "randint": lambda n: torch.randint(-2, 5, (n,)),
    "randperm": torch.randperm,
    "dropout": lambda n: F.dropout(torch.ones(n), 0.2),
    "bernoulli": lambda n: torch.bernoulli(torch.full((n,), 0.001)),
    "multinomial": lambda n: torch.multinomial(torch.tensor([1.0, 0, 3]), n, True),
    "multinomial without replacement": lambda n: torch.multinomial(torch.tensor([1.0, 0, 3]).expand(n, 3), 1),
    "orthogonal": lambda n: nn.init.orthogonal_(torch.empty(20, 30)),
}


@contextmanager
def portably():
    exact.switch(True)
    try:
        yield
    finally:
        exact.switch(False)


def bell_shaped(shape, seed):
    """From sums of whole numbers, which are the same everywhere."""
    whole = np.random.default_rng(seed).integers(-(2**21), 2**21, (3, *shape)).sum(0)
    return torch.tensor(np.asarray(whole / (2**21 - 1.3)), dtype=torch.float32)


def operands_of(name):
    return [bell_shaped(shape, at) for at, shape in enumerate(CASES[name][1:])]


def results_of(name, operands, *, used_again=False):
    """Return the result, and the operands' gradients. A further use shows the order in which those are added."""
    operands = [own.detach().requires_grad_() for own in operands]
    result = CASES[name][0](*operands)
    if result.requires_grad:
        ends = [result, *(own * 3 for own in operands if used_again)]
        torch.autograd.backward(ends, [bell_shaped(own.shape, 99).to(own.dtype) for own in ends])
    return [result.detach(), *(own.grad for own in operands if own.grad is not None)]


def second_gradients(name):
    """Of a penalty on the gradient."""
    operands = [own.requires_grad_() for own in operands_of(name)]
    result = CASES[name][0](*operands)
    (gradient,) = torch.autograd.grad(result, operands[0], result * bell_shaped(result.shape, 99), create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), operands, materialize_grads=True)


def digests():
    """Whole numbers bring ties and zeros, where a gradient is a convention. NaN has many forms."""
    with portably():
        found = {name: results_of(name, operands_of(name), used_again=True) for name in CASES}
        for name in CASES:
            found[name] += results_of(name, [own.round() + 0 for own in operands_of(name)])
        found |= {f"{name}, twice": second_gradients(name) for name in TWICE}
        for name, draw in DRAWS.items():
            torch.manual_seed(0)
            found[name] = [draw(1000)]
    contents = {name: b"".join(own.nan_to_num(7).numpy().tobytes() for own in found[name]) for name in found}
    return {name: hashlib.sha256(content).hexdigest()[:8] for name, content in contents.items()}


if __name__ == "__main__":
    print(json.dumps(digests(), indent=0))

"""Torch's own losses and layers are each refused a trace, or have the eager bits: alone, and batched as in a stack.

Each is traced on a shard of plain random numbers. Later shards have what that one lacks: zeros, ties and ignored rows.
"""

import itertools
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, tensor_split
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from parallel_trainer.config.schema import Config
from parallel_trainer.data.loading import load_source
from parallel_trainer.models.built_in import _activation_layer
from parallel_trainer.objectives import losses
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.support.seeds import Purpose, seed_torch
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import load_trial
from parallel_trainer.training.gradients.trace import shard_trace
from parallel_trainer.training.gradients.trace.memory import new_scratch, optimised
from parallel_trainer.training.gradients.trace.program import NotTraceable, compile_trace, run_alone, same_bits
from parallel_trainer.training.gradients.trace.python_state import PythonState
from parallel_trainer.training.gradients.trace.shard_trace import described, roots_of, trace_shard
from parallel_trainer.training.gradients.trace.tracer import Tracer
from parallel_trainer.training.model import masks
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.passes.forward import Given, shard_pass, term_groups
from parallel_trainer.training.stacks.batching import batched, lying_as, parts_of
from parallel_trainer.training.types.shards import Shard, Subset
from tests.support.slow import one_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS, WIDTH, MEMBERS, LATER_BATCHES = 16, 4, 3, 3
WEIGHTS = [0.37, 1.13, 2.71, 0.59]


def values(*shape, rare):
    """If `rare`, about a tenth are zeros of either sign, and a fifth are tied at the top or at the bottom."""
    drawn = torch.randn(ROWS, *shape)
    return torch.where(drawn.abs() < 0.12, drawn * 0, drawn.clamp(-1.25, 1.25)) if rare else drawn


def classes(*shape, rare, ignored=None):
    drawn = torch.randint(WIDTH, (ROWS, *shape))
    if ignored is None:
        return drawn
    drawn[drawn == ignored] = 0
    return drawn.masked_fill(torch.rand(drawn.shape) < 0.15, ignored) if rare else drawn


def fractions(*shape, rare):
    drawn = torch.rand(ROWS, *shape)
    return (1.4 * drawn - 0.2).clamp(0, 1) if rare else drawn


def signs(*shape, rare):
    return torch.randn(ROWS, *shape).sign()


def label_sets(*, rare):
    drawn = torch.rand(ROWS, WIDTH).argsort(dim=1)
    return drawn.masked_fill(torch.rand(ROWS, WIDTH) < 0.3, -1) if rare else drawn


def transcripts(*, rare):
    lengths = torch.randint(1, 3, (ROWS,)) if rare else torch.full((ROWS,), 2)
    return torch.randint(1, WIDTH, (ROWS, 2)), lengths


class Scaled(nn.Module):
    """A weight before the layer, which keeps zeros and ties, and whose gradient passes through the layer."""

    def __init__(self, layer, call):
        super().__init__()
        self.gain, self.layer, self.call = nn.Parameter(torch.tensor([0.9])), layer, call

    def forward(self, x):
        output = self.call(self.layer, x * self.gain)
        return output[0] if isinstance(output, tuple) else output


def one_value(*, rare):
    return values(1, rare=rare)


def once(layer, x):
    return layer(x)


def attending_if_positive(layer, x):
    seen = (x[..., :1] > 0).expand(-1, -1, x.shape[1])
    return functional.scaled_dot_product_attention(x, x, x, seen, dropout_p=0.1)


def distance(output, target):
    return (output.reshape(ROWS, -1) - target).square().sum(dim=1)


@dataclass
class Case:
    layer: Callable = nn.Identity
    shape: tuple = (WIDTH,)
    call: Callable = once
    loss: Callable = distance
    target: Callable = one_value
    row_weights: bool = False

    def shard(self, rare):
        weights = fractions(rare=rare) if self.row_weights else None
        return Given(values(*self.shape, rare=rare), self.target(rare=rare), weights, ROWS)


def spelt(name, args=(), options=None):
    named = [f"{key}={'…' if torch.is_tensor(value) else value}" for key, value in (options or {}).items()]
    return f"{name}({', '.join([*map(str, args), *named])})"


def loss_cases():
    weight, each = torch.tensor(WEIGHTS), partial(values, WIDTH)
    weighted, smoothed = {"weight": weight}, {"label_smoothing": 0.1}
    ignoring, unit, sides = partial(classes, ignored=-100), partial(fractions, WIDTH), partial(signs, WIDTH)

    def plain(loss, output, target):
        return loss(output, target)

    def of_logs(loss, output, target):
        return loss(output.log_softmax(1), target)

    def of_pairs(loss, output, target):
        return loss(output, output.flip(0), target)

    def of_steps(loss, output, target):
        return loss(output.permute(2, 0, 1).log_softmax(2), target[0], torch.full((ROWS,), 5), target[1])

    # The loss, how it is called, the shape of a row's outputs, its targets, and its options.
    table = [
        *((name, plain, (), each, [{}]) for name in ("L1Loss", "MSELoss")),
        ("SmoothL1Loss", plain, (), each, [{}, {"beta": 0.0}]),
        ("HuberLoss", plain, (), each, [{}, {"delta": 0.3}]),
        ("CrossEntropyLoss", plain, (), ignoring, [{}, weighted, smoothed, weighted | smoothed]),
        ("CrossEntropyLoss", plain, (), partial(classes, ignored=2), [weighted | {"ignore_index": 2}]),
        ("CrossEntropyLoss", plain, (3,), partial(ignoring, 3), [{}, weighted | smoothed]),
        ("CrossEntropyLoss", plain, (2, 3), partial(ignoring, 2, 3), [weighted]),
        ("CrossEntropyLoss", lambda loss, x, y: loss(x, y / 2), (), unit, [weighted | smoothed | {"ignore_index": -1}]),
        ("NLLLoss", of_logs, (), ignoring, [{}, weighted]),
        ("NLLLoss2d", of_logs, (2, 3), partial(ignoring, 2, 3), [{}]),
        ("KLDivLoss", of_logs, (), unit, [{}, {"log_target": True}]),
        ("BCELoss", lambda loss, x, y: loss(x.sigmoid(), y), (), unit, [{}, weighted]),
        ("BCEWithLogitsLoss", plain, (), unit, [{}, weighted, {"pos_weight": weight}]),
        ("PoissonNLLLoss", lambda loss, x, y: loss(x.abs(), 3 * y), (), unit, [{}, {"log_input": False, "full": True}]),
        ("GaussianNLLLoss", lambda loss, x, y: loss(x, y, x.square()), (), each, [{}, {"full": True}]),
        ("HingeEmbeddingLoss", plain, (), sides, [{}]),
        ("SoftMarginLoss", plain, (), sides, [{}]),
        ("MultiLabelSoftMarginLoss", plain, (), unit, [{}, weighted]),
        ("MultiLabelMarginLoss", plain, (), label_sets, [{}]),
        ("MultiMarginLoss", plain, (), classes, [{}, weighted | {"p": 2}]),
        ("CosineEmbeddingLoss", of_pairs, (), signs, [{"margin": 0.2}]),
        ("MarginRankingLoss", of_pairs, (), sides, [{}]),
        ("TripletMarginLoss", of_pairs, (), each, [{}, {"p": 1, "swap": True}]),
        ("TripletMarginWithDistanceLoss", of_pairs, (), each, [{}, {"swap": True}]),
        ("CTCLoss", of_steps, (5,), transcripts, [{}, {"zero_infinity": True}]),
    ]
    for name, call, more, target, settings in table:
        for options, reduction in itertools.product(settings, ("mean", "sum", "none")):
            options = options | {"reduction": reduction}
            with pytest.warns(FutureWarning) if name == "NLLLoss2d" else nullcontext():
                loss = partial(call, getattr(nn, name)(**options))
            yield spelt(name, more, options), Case(shape=(WIDTH, *more), loss=loss, target=target)

    built_in = {
        "cross_entropy": (losses.CrossEntropy(), ignoring),
        "weighted cross_entropy": (losses.CrossEntropy(WEIGHTS), ignoring),
        "smoothed cross_entropy": (losses.CrossEntropy(WEIGHTS, label_smoothing=0.1), ignoring),
        "binary_cross_entropy": (losses.BinaryCrossEntropy(WEIGHTS), unit),
        "mse": (losses.mse, each),
        "l1": (losses.l1, each),
    }
    for name, (loss, target) in built_in.items():
        yield f"built-in {name}", Case(loss=loss, target=target)
        yield f"built-in {name} with row weights", Case(loss=loss, target=target, row_weights=True)


def layer_cases():
    def case(name, shape, *args, call=once, **options):
        return spelt(name, args, options), Case(partial(getattr(nn, name), *args, **options), shape, call)

    def twice(layer, x):
        return layer(x, x.flip(0))

    def coded(layer, x):
        return layer(x.abs().mul(2).long().clamp(max=4)) * x.mean()

    def own_classes(layer, x):
        return layer(x, x.argmax(1))

    def unpooled(pool):
        return lambda layer, x: layer(*pool(x, 2, return_indices=True))

    flat, steps = (WIDTH,), (3, WIDTH)
    for name in """
        CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU RReLU ReLU ReLU6
        SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Identity Dropout AlphaDropout
        """.split():
        yield case(name, flat)
    yield from (case(name, flat, 1) for name in ("Softmax", "Softmin", "LogSoftmax"))
    yield from (case(name, flat, inplace=True) for name in ("ReLU", "SiLU", "ELU", "Dropout"))
    yield from (case(name, flat, WIDTH) for name in ("LayerNorm", "RMSNorm"))
    yield from (case(name, flat, WIDTH, 5) for name in ("RNNCell", "LSTMCell", "GRUCell"))
    yield from (case(name, steps, WIDTH, 5, batch_first=True) for name in ("RNN", "LSTM", "GRU"))
    yield from (case(name, flat, call=twice) for name in ("CosineSimilarity", "PairwiseDistance"))
    yield from (case("EmbeddingBag", flat, 5, 3, mode=mode, call=coded) for mode in ("sum", "mean", "max"))
    yield case("Embedding", flat, 5, 3, call=coded)
    yield case("Embedding", flat, 5, 3, padding_idx=0, scale_grad_by_freq=True, call=coded)
    yield case("GELU", (32,), "tanh")
    yield case("Threshold", flat, 0.0, 0.5)
    yield case("Linear", flat, WIDTH, 5)
    yield case("Linear", (WIDTH, 3), WIDTH, 5, call=lambda layer, x: layer(x.transpose(1, 2)), bias=True)
    yield case("Bilinear", flat, WIDTH, WIDTH, 3, call=twice)
    yield case("BatchNorm1d", flat, WIDTH, momentum=None)
    yield case("Flatten", steps)
    yield case("Unflatten", flat, 1, (2, 2))
    yield case("Unfold", (2, 3, 3), 2)
    yield case("Fold", (4, 4), 3, 2)
    yield case("MultiheadAttention", steps, WIDTH, 2, batch_first=True, call=lambda layer, x: layer(x, x, x))
    yield "attention, with rows that see nothing", Case(shape=steps, call=attending_if_positive)
    yield case("TransformerEncoderLayer", steps, WIDTH, 2, 8, batch_first=True)
    yield case("TransformerDecoderLayer", steps, WIDTH, 2, 8, 0.0, batch_first=True, call=twice)
    yield case("AdaptiveLogSoftmaxWithLoss", flat, WIDTH, WIDTH, [2], call=own_classes)
    if hasattr(nn, "LinearCrossEntropyLoss"):
        yield case("LinearCrossEntropyLoss", flat, WIDTH, WIDTH, reduction="none", call=own_classes)
    image = (4, 4, 4)
    yield from (case(name, image) for name in ("Softmax2d", "FeatureAlphaDropout"))
    for name in ("PixelShuffle", "PixelUnshuffle", "ChannelShuffle", "LocalResponseNorm", "CrossMapLRN2d"):
        yield case(name, image, 2)
    yield case("GroupNorm", image, 2, 4)
    yield from (case("Upsample", image, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear", "bicubic"))
    for axes in (1, 2, 3):
        shape, suffix = (2, *[4] * axes), f"{axes}d"
        yield from (case(name + suffix, shape, 2, 3, 2) for name in ("Conv", "ConvTranspose"))
        for name in ("BatchNorm", "MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"):
            yield case(name + suffix, shape, 2)
        yield from (case(f"{name}Pad{suffix}", shape, 1) for name in ("Zero", "Reflection", "Replication", "Circular"))
        yield case(f"InstanceNorm{suffix}", shape, 2, affine=True)
        yield case(f"ConstantPad{suffix}", shape, 1, 0.5)
        yield case(f"LPPool{suffix}", shape, 2, 2)
        yield case(f"Dropout{suffix}", shape)
        yield case(f"MaxUnpool{suffix}", shape, 2, call=unpooled(getattr(functional, f"max_pool{suffix}")))
        if axes > 1:
            yield case(f"FractionalMaxPool{suffix}", shape, 2, output_size=2)


def uneven_steps(x):
    """Two steps whose sizes add up to the rows, as a packed sequence's do. Torch reads them without an operator."""
    second = (x[:, 0] == 0).sum().clamp(max=2) + 4
    return PackedSequence(x, torch.stack([ROWS - second, second]))


def function_cases():
    """Functions whose C++ reads values, or asks whether a tracer listens, and their harmless neighbours."""
    functions = {
        "prod": lambda x: x.prod(dim=1),
        "prod of all": lambda x: x + (1 + x / 8).prod() + x[0].prod(),
        "cumprod": lambda x: x.cumprod(dim=1),
        "cumsum": lambda x: x.cumsum(dim=1),
        "logcumsumexp": lambda x: x.logcumsumexp(dim=1),
        "max of all": lambda x: x / x.max(),
        "median of all": lambda x: x - x.median(),
        "max": lambda x: x.max(dim=1).values,
        "amax": lambda x: x.amax(dim=1),
        "maximum": lambda x: torch.maximum(x, -x.flip(1)),
        "sort": lambda x: x.sort(dim=1).values,
        "topk": lambda x: x.topk(2).values,
        "quantile": lambda x: x.quantile(0.3, dim=1),
        "std": lambda x: x.std(dim=1),
        "normalize": lambda x: functional.normalize(x),
        "cdist": lambda x: torch.cdist(x, x.flip(0)),
        "det": lambda x: torch.linalg.det(x.view(ROWS, 2, 2)),
        "matrix_exp": lambda x: torch.linalg.matrix_exp(x.view(ROWS, 2, 2)),
        "svdvals": lambda x: torch.linalg.svdvals(x.view(ROWS, 2, 2)),
        "einsum": lambda x: torch.einsum("ij,ik->ijk", x, x),
        "gather": lambda x: x.gather(1, x.argmax(1, keepdim=True)),
        "columns": lambda x: x[:, [2, 0, 2]],
        "masked_fill": lambda x: x.masked_fill(x == 0, 0.5),
        "masked_fill by a tensor": lambda x: x.masked_fill(x == 0, x.mean()),
        "scatter_reduce": lambda x: x.scatter_reduce(1, x.argsort(1) // 2, x, "prod"),
        "one_hot": lambda x: x * functional.one_hot(x.argmax(1), WIDTH),
        "residual": lambda x: x + x.tanh() * x,
        "tensor_split": lambda x: x + tensor_split(x, (x == 0).sum().view(1) + 1)[0].sum(),
        "unpacking": lambda x: x * pad_packed_sequence(uneven_steps(x))[0][1].sum(),
    }
    for name, function in functions.items():
        yield name, Case(call=partial(lambda function, layer, x: function(x), function))
    yield "packed RNN", Case(partial(nn.RNN, WIDTH, 3), call=lambda layer, x: layer(uneven_steps(x))[0].data)


def mlp_cases():
    def mlp(activation):
        hidden = nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), _activation_layer(activation), nn.Dropout(0.2)
        return nn.Sequential(*hidden, nn.Linear(8, WIDTH))

    for activation in ("relu", "gelu", "tanh"):
        yield f"mlp with {activation}", Case(partial(mlp, activation), loss=losses.CrossEntropy(), target=classes)


CASES = dict(itertools.chain(loss_cases(), layer_cases(), function_cases(), mlp_cases()))


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    np.savez(folder / "data.npz", x=np.zeros((4, WIDTH), np.float32), y=np.arange(4))
    config = Config.model_validate({"data": {"path": "data.npz"}, "model": "mlp", "loss": "cross_entropy"})
    loader = PartLoader(folder)
    return load_trial(1, config, load_source(config, loader), None, loader)


SHARD = Shard(Subset.TRAINING, 1, 0, 0, 1, np.arange(0))


class Differs(AssertionError):
    pass


class Subject:
    """A case's model, traced on a plain shard. Raises `NotTraceable`."""

    def __init__(self, trial, case):
        torch.manual_seed(0)
        self.case, self.trial = case, replace(trial, losses=[case.loss])
        self.fold = Fold(self.trial, None, None, [])
        masks.install()
        self.model = FlatModel(Scaled(case.layer(), case.call), torch.float32)
        self.weights = self.model.weights * (1 + torch.rand(MEMBERS, len(self.model.weights)) / 10)
        self.weights[:, 0] = torch.tensor([0.9, 1.0, 1.1])
        self.batches = [[case.shard(rare=batch > 0) for _ in range(MEMBERS)] for batch in range(1 + LATER_BATCHES)]
        self.expected = [list(itertools.starmap(self._eagerly, enumerate(batch))) for batch in self.batches]
        state = PythonState(roots_of(self.trial, self.model))
        self.traced = trace_shard(self.fold, self.model, state, SHARD, self.batches[0][0])

    def _begin(self, member):
        self.model.weights.copy_(self.weights[member])
        self.model.buffers.reset()
        seed_torch(member, Purpose.PASS)

    def _eagerly(self, member, given):
        self._begin(member)
        terms = shard_pass(self.fold, self.model.module, given, SHARD).terms
        (total,) = term_groups(terms).values()
        gradients = torch.autograd.grad(total, self.model.parameters, allow_unused=True)
        moments = [call.moments for call in self.model.batch_norms.take_calls()]
        return repr([term.read() for term in terms]), [one for one in gradients if one is not None] + moments

    def _compare(self, tensors, expected):
        results = self.traced.form.with_tensors(tensors)
        (gradients,) = results.gradients.values()
        found = [*gradients.values(), *(call.moments for call in results.norms)]
        if repr([term.read() for term in results.terms]) != expected[0] or not same_bits(found, expected[1]):
            raise Differs

    def _each_batch(self, compute):
        """A trace may raise for a rare shard, which eager code then computes. A plain one it must take."""
        for number, (batch, expected) in enumerate(zip(self.batches, self.expected, strict=True)):
            with suppress(RuntimeError, IndexError) if number else nullcontext():
                for found, own in zip(compute(batch), expected, strict=True):
                    self._compare(found, own)

    def check_alone(self):
        program = compile_trace(optimised(self.traced.trace, new_scratch()))

        def compute(batch):
            for member, given in enumerate(batch):
                self._begin(member)
                yield run_alone(program(*described(given)[1]))

        self._each_batch(compute)

    def check_stacked(self):
        parts, outside = parts_of(self.traced), self.traced.trace.outside
        noise, constants = (
            compile_trace(optimised(parts.noise, new_scratch())),
            run_alone(compile_trace(parts.constants)()),
        )
        fixed = [*constants, *(span.onto(outside[span.block]) for span in parts.spans)]
        views = [
            replace(v, shape=(MEMBERS, *v.shape), strides=(v.extent, *v.strides)) for v in self.traced.trace.inputs
        ]

        def inputs(batch):
            rows = []
            for member, given in enumerate(batch):
                self._begin(member)
                rows.append([*described(given)[1], *run_alone(noise()), *fixed])
            tensors = list(map(torch.stack, zip(*rows, strict=True)))
            return [*map(lying_as, views, tensors), *tensors[len(views) :]]

        main = replace(parts.main, outside={self.traced.weights: self.weights})
        program = compile_trace(optimised(batched(main, inputs(self.batches[0]), MEMBERS), new_scratch()))
        self._each_batch(lambda batch: zip(*run_alone(program(*inputs(batch))), strict=True))


MUST_BE_STACKED = (
    *("mlp", "built-in", "Linear", "Embedding(", "Dropout", "BatchNorm", "LayerNorm", "Conv", "MaxPool", "AvgPool"),
    *(
        "ReLU",
        "GELU",
        "SiLU",
        "Tanh",
        "Mish",
        "Sigmoid",
        "LSTM",
        "GRU",
        "MultiheadAttention",
        "attention",
        "TransformerEncoderLayer",
    ),
    *("L1Loss", "MSELoss", "HuberLoss", "NLLLoss", "BCEWithLogitsLoss", "residual", "gather", "columns", "topk"),
    *("CrossEntropyLoss(reduction", "CrossEntropyLoss(weight=…, reduction", "CrossEntropyLoss(label_smoothing"),
)


@pytest.mark.parametrize("name", one_in(2, CASES))
def test_it_is_refused_or_has_the_eager_bits(trial, name):
    try:
        subject = Subject(trial, CASES[name])
        subject.check_alone()
        subject.check_stacked()
    except NotTraceable as refusal:
        assert not name.startswith(MUST_BE_STACKED), refusal


def test_the_sweep_has_every_loss_and_layer():
    containers = "Module Sequential ModuleList ModuleDict ParameterList ParameterDict Container DataParallel".split()
    made_of_others = "RNNBase RNNCellBase Transformer TransformerEncoder TransformerDecoder SyncBatchNorm".split()
    kinds = {name for name, kind in vars(nn).items() if isinstance(kind, type) and issubclass(kind, nn.Module)}
    missing = kinds - {name.partition("(")[0] for name in CASES} - {*containers, *made_of_others}
    assert not {name for name in missing if not name.startswith(("Lazy", "Upsampling"))}


@pytest.mark.parametrize("name", ["CrossEntropyLoss(weight=…, label_smoothing=0.1, reduction=mean)"])
def test_the_sweep_finds_a_wrong_trace_if_the_eager_kernels_go_unseen(trial, monkeypatch, name):
    monkeypatch.setattr(shard_trace, "require_same_kernels", lambda eager, traced: None)
    with pytest.raises(Differs):
        Subject(trial, CASES[name]).check_alone()


def test_the_sweep_finds_a_wrong_trace_if_lengths_can_be_read(trial, monkeypatch):
    monkeypatch.setattr(Tracer, "_hide", lambda tracer, tensors: None)
    with pytest.raises(Differs):
        Subject(trial, CASES["unpacking"]).check_alone()

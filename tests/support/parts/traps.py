"""Ordinary PyTorch code that a trainer can misunderstand. All of it takes 6 features, and most 3 classes."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


class Base(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        self.head = nn.Linear(6, outputs)

    def forward(self, x):
        return self.head(x)


class InnerBackward(Base):
    def forward(self, x, y=None):
        if not self.training:
            return self.head(x)
        F.cross_entropy(self.head(-x), y).backward()
        return F.cross_entropy(self.head(x), y)


class GradientPenalty(Base):
    def forward(self, x, y=None):
        if not self.training:
            return self.head(x)
        losses = F.cross_entropy(self.head(x.requires_grad_()), y, reduction="none")
        return losses + torch.autograd.grad(losses.sum(), x, create_graph=True)[0].square().sum(1)


class Contrastive(Base):
    def forward(self, x, y=None):
        if not self.training:
            return self.head(x)
        return F.cross_entropy(self.head(x) @ self.head(x.flip(1)).T, torch.arange(len(x)))


class Variational(Base):
    def forward(self, x):
        noisy = torch.distributions.Normal(x, 0.1).rsample() + torch.randn_like(x)
        return self.head(F.dropout(noisy.flip(1) if np.random.rand() < 0.5 else noisy, 0.3, self.training))


class Shuffling(Base):
    def forward(self, x):
        return self.head(x + 0.1 * x[:, torch.randperm(6)] * torch.randint(9, x.shape))


class Centring(Base):
    def forward(self, x):
        return self.head(x - x.mean(0))


class Usage(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("usage", torch.zeros(6))

    def forward(self, x):
        if self.training:
            self.usage += torch.bincount(x.argmax(1), minlength=6)
        return self.head(x)


class Annealed(Base):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        return self.head(x) * (1 + self.steps // 100)


class Listed(Base):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(6, 6)]

    def forward(self, x):
        return self.head(self.layers[0](x))


class Growing(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, x):
        self.seen.resize_(len(x))
        return self.head(x)


class Offset(Base):
    def __init__(self, offset):
        super().__init__()
        self.register_buffer("offset", torch.tensor(offset, dtype=torch.float64))

    def forward(self, x):
        return self.head(x) + self.offset


class Distilled(Base):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)).eval()

    def forward(self, x):
        return self.head(x) + self.teacher(x)


class LikeLightning(Base):
    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.3)


class TwoInputs(Base):
    def forward(self, signal, age):
        return self.head(torch.cat([signal, age], 1))


class Attending(Base):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 1, batch_first=True)

    def forward(self, x, padding):
        return self.head(self.attention(x, x, x, key_padding_mask=padding)[0][:, 0])


class Tempered(Base):
    temperature = 2.0

    def get_extra_state(self):
        return {"temperature": self.temperature}

    def set_extra_state(self, state):
        self.temperature = state["temperature"]

    def forward(self, x):
        return self.head(x) / self.temperature


class Spectral(Base):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(4, dtype=torch.complex64))

    def forward(self, x):
        return self.head(torch.fft.irfft(torch.fft.rfft(x) * self.filter))


class Graph(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("adjacency", (torch.rand(6, 6) > 0.5).float().to_sparse())
        self.projection = torch.randn(6, 6)

    def forward(self, x):
        return self.head(torch.sparse.mm(self.adjacency, x.T).T @ self.projection.to(x.device))


def normed(compiled=False):
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    return torch.compile(model, backend="aot_eager") if compiled else model


def scripted(norm=False):
    return torch.jit.script(normed() if norm else nn.Sequential(nn.Linear(6, 3)))


def bag():
    return nn.EmbeddingBag(41, 3, sparse=True)


def quantized():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 3), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model.train())


def ending_in(end, outputs):
    ends = {"sigmoid": nn.Sigmoid(), "softmax": nn.Softmax(1), "nothing": nn.Identity()}
    return nn.Sequential(nn.Linear(6, outputs), ends[end], nn.Flatten(0) if outputs == 1 else nn.Identity())


class CentreLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, output, target):
        loss = F.cross_entropy(output - self.centre, target)
        self.centre.lerp_(output.detach().mean(0), 0.1)
        return loss


def summed(output, target):
    return F.cross_entropy(output, target, reduction="sum")


def log_cosh(output, target):
    return torch.log(torch.cosh(output - target))


def hinge(output, target):
    return torch.relu(1 - output * target)


def bce(output, target):
    return F.binary_cross_entropy(output, target.to(output))


def ordinal(output, target):
    return F.binary_cross_entropy_with_logits(output, (target[:, None] > torch.arange(2)).to(output))


def float_labels():
    return torch.utils.data.TensorDataset(torch.randn(96, 6), torch.arange(96.0) % 2)


def pairwise(output, target):
    scores = output.squeeze(1)
    return F.softplus((scores[:, None] - scores) * (target[:, None] - target).sign())


def mean_error(outputs, targets):
    return (outputs - targets).abs().mean()


def rescaled(items):
    return torch.stack([x for x, _ in items]) * 5 - 1, torch.stack([y for _, y in items])


class Tagged(torch.utils.data.Dataset):
    """Row 0 has one tag, and so looks one-hot."""

    def __init__(self, gaps=False):
        self.x = torch.randn(96, 6, generator=torch.Generator().manual_seed(0))
        self.y = (self.x[:, :3] > 0).float()
        self.y[0] = torch.tensor([1.0, 0, 0])
        self.y[1::4, 1] = torch.nan if gaps else self.y[1::4, 1]

    def __len__(self):
        return 96

    def __getitem__(self, row):
        return self.x[row], self.y[row]


def masked_bce(output, target):
    known = ~target.isnan()
    return F.binary_cross_entropy_with_logits(output[known], target[known], reduction="sum"), known.sum()


class Diagnoses(torch.utils.data.Dataset):
    """Its items number "normal" before "cancer", which is not the alphabet's order."""

    def __len__(self):
        return 96

    def __getitem__(self, row):
        return torch.full([6], row % 2 - 0.5), row % 2


class Noise:
    def __init__(self):
        self.state = np.random.RandomState()

    def set_random_state(self, seed):
        self.state = np.random.RandomState(seed)

    def __call__(self, x):
        return x + self.state.normal(size=6)


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.transforms, self.generator = [Noise()], np.random.default_rng(0)

    def __len__(self):
        return 96

    def __getitem__(self, row):
        return self.transforms[0](row % 3 + self.generator.normal(size=6)), row % 3


class TwoModes(torch.optim.SGD):
    """As a schedule-free optimizer: it steps only after `train()`, and `eval()` moves the weights."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.param_groups[0]["train_mode"] = False

    def train(self):
        self._switch(True, 2.0)

    def eval(self):
        self._switch(False, 0.5)

    def step(self, closure=None):
        assert self.param_groups[0]["train_mode"]
        return super().step(closure)

    @torch.no_grad()
    def _switch(self, mode, factor):
        group = self.param_groups[0]
        for parameter in group["params"] if group["train_mode"] != mode and group.get("has_trained") else ():
            parameter.mul_(factor)
        group.update(train_mode=mode, has_trained=True)


class OwnPlateau(torch.optim.lr_scheduler.ReduceLROnPlateau):
    pass


def tagger():
    return nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 4))


def tag_loss(output, target):
    return nn.functional.cross_entropy(output.flatten(0, 1), target.flatten())


def clamped_count(output, target):
    valid = target > 1.5
    return (output[:, 0] - target)[valid].square().sum(), valid.sum().clamp(min=1)


class InPlace(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(96, 6)

    def __len__(self):
        return 96

    def __getitem__(self, row):
        return self.x[row].mul_(0.5), row % 3


class Counted(Base):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class LateWarmUp(Base):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return super().forward(x) * (1 if self.steps > 1000 else 0.5)


class FirstMean(Base):
    mean = None

    def forward(self, x):
        self.mean = x.mean(0) if self.mean is None else self.mean
        return super().forward(x - self.mean)


class Product(nn.Linear):
    def __init__(self):
        super().__init__(6, 2)

    def forward(self, x):
        return super().forward(x).sigmoid().prod(1)


class Mean(Product):
    def forward(self, x):
        return 0.5 + nn.Linear.forward(self, x).sum(1) / 20


class Flat(Product):
    def forward(self, x):
        return nn.Linear.forward(self, x).sum(1)


class Filling(Base):
    def forward(self, x, padding):
        return super().forward(x.masked_fill(padding[..., None], 0).sum(1))


class Embedding(nn.Embedding):
    def __init__(self, cast):
        super().__init__(20, 3)
        self.cast = cast

    def forward(self, x):
        return super().forward(x.long().clamp(0, 19) if self.cast else x).mean(1)


def in_double():
    return Base().double()


def focal(chances, target):
    right = torch.where(target > 0, chances, 1 - chances)
    return -((1 - right) ** 2) * right.log()


def logistic(output, target):
    return torch.where(target > 0, -output, output).exp().log1p()


def squeezing_bce(output, target):
    return nn.functional.binary_cross_entropy_with_logits(output.squeeze(1), target)


def plateau_by_a_function(optimizer, patience):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience)


class Backbone(nn.Module):
    def __init__(self, frozen=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4, affine=False))
        self.body.requires_grad_(not frozen)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.body(x))

"""Ways of training as people write them: contrastive losses, a GAN, SAM, ArcFace, and adapters on a frozen base."""

import collections

import torch
from torch import nn
from torch.nn import functional

Views = collections.namedtuple("Views", "first second scale")


def hidden(inputs, noisy):
    return [nn.Linear(inputs, 8), *[nn.BatchNorm1d(8), nn.Dropout(0.2)] * noisy, nn.Tanh()]


def net(outputs=3, noisy=True):
    return nn.Sequential(*hidden(6, noisy), nn.Linear(8, outputs))


class TwoTowers(nn.Module):
    """Gives a learnt temperature beside its two embeddings, as CLIP does."""

    def __init__(self, noisy=True):
        super().__init__()
        self.first, self.second = (nn.Sequential(*hidden(3, noisy), nn.Linear(8, 4)) for _ in range(2))
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return Views(self.first(x[:, :3]), self.second(x[:, 3:]), self.log_scale.exp())


def info_nce(views, target):
    logits = views.scale * functional.normalize(views.first) @ functional.normalize(views.second).T
    matches = torch.arange(len(logits), device=logits.device)
    hits = logits.argmax(1) == matches
    return {"nce": functional.cross_entropy(logits, matches), "log": {"matched": hits, "rows": len(logits)}}


class Stacked(TwoTowers):
    def forward(self, x):
        return torch.cat(super().forward(x)[:2])


def spread(output, target):
    return -torch.pdist(output).mean()


class ArcFace(nn.Module):
    def __init__(self, classes=3, size=3):
        super().__init__()
        self.centres = nn.Linear(size, classes, bias=False)

    def forward(self, output, target):
        cosines = functional.normalize(output) @ functional.normalize(self.centres.weight).T
        own = target[:, None] == torch.arange(cosines.shape[1], device=target.device)
        return functional.cross_entropy(8 * (cosines - 0.2 * own), target)


class Gan(nn.Module):
    def __init__(self, noisy=True):
        super().__init__()
        self.generator = nn.Sequential(*hidden(6, noisy), nn.Linear(8, 6))
        self.critic = nn.Sequential(*hidden(6, noisy), nn.Linear(8, 1))
        self.noisy = noisy

    def forward(self, x):
        return self.generator(torch.randn_like(x) if self.noisy else x.flip(1).sin())


def critic_loss(model, x, target):
    """With a gradient penalty, and without detaching the generator."""
    x = x.detach().requires_grad_()
    real, fake = model.critic(x).squeeze(1), model.critic(model(x.detach())).squeeze(1)
    (slope,) = torch.autograd.grad(real.sum(), x, create_graph=True)
    return {"margin": functional.softplus(-real) + functional.softplus(fake), "penalty": slope.square().sum(1)}


def generator_loss(model, x, target):
    return functional.softplus(-model.critic(model(x))).mean()


def clip_critic(model):
    model.critic[0].weight.clamp_(-0.3, 0.3)


class Sam(torch.optim.Optimizer):
    """It wants the gradient first, assigns to `.data`, and keeps its base optimizer's state out of its own."""

    def __init__(self, params, base_optimizer, radius=0.05, **settings):
        super().__init__(params, {"radius": radius, **settings})
        self.base = base_optimizer(self.param_groups, **settings)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None, "SAM needs a closure"
        trained = [one for group in self.param_groups for one in group["params"] if one.grad is not None]
        norm, before = torch.stack([one.grad.norm() for one in trained]).norm(), [one.data.clone() for one in trained]
        for one in trained:
            one.data.add_(one.grad * (self.defaults["radius"] / norm))
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for one, values in zip(trained, before, strict=True):
            one.data = values
        self.base.step()


class ClosureFirstSam(Sam):
    def step(self, closure=None):
        closure()
        super().step(closure)


class InsistentSam(Sam):
    def step(self, closure):
        super().step(closure)


class Assigning(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            for one in group["params"]:
                one.data = one.data - group["lr"] * one.grad


class Adapted(nn.Module):
    """1.2 MiB of frozen weights, between trained ones."""

    def __init__(self, base=None):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Dropout(0.2))
        self.base = nn.Sequential(nn.Linear(32, 4800), nn.ReLU(), nn.Linear(4800, 32)).requires_grad_(False)
        self.down, self.up, self.head = nn.Linear(32, 2), nn.Linear(2, 32), nn.Linear(32, 3)
        if base is not None:
            self.base.load_state_dict(torch.load(base))
            self.down.requires_grad_(False)  # as it was drawn, so it differs from fold to fold

    def forward(self, x):
        x = self.first(x)
        return self.head(self.base(x) + self.up(self.down(x)))


class Merging(Adapted):
    """Adds its adapter to the base for evaluation, as loralib does."""

    def train(self, mode=True):
        if mode != self.training:
            self.base[2].bias.data += -self.up.bias.data if mode else self.up.bias.data
        return super().train(mode)


def rows(count, start=0):
    values = torch.randn(200, 6, generator=torch.Generator().manual_seed(0))[start : start + count]
    return torch.utils.data.TensorDataset(values, (values[:, 0] > 0).long() + (values[:, 1] > 0))


def loader():
    return torch.utils.data.DataLoader(rows(32))


class Stopping(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        breakpoint()
        return super().forward(x)


class Embedded(nn.Module):
    """For a table: an embedding for each column of categories."""

    def __init__(self, info):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(count, 2) for count in info.categories.values())
        self.head = nn.Linear(len(info.columns) + len(info.categories), info.outputs)

    def forward(self, numbers, codes):
        return self.head(torch.cat([numbers, *(table(codes[:, at]) for at, table in enumerate(self.tables))], 1))


class Similarities(TwoTowers):
    def forward(self, x):
        views = super().forward(x)
        return views.first @ views.second.T


class Twins(TwoTowers):
    def forward(self, first, second):
        return Views(self.first(first), self.first(second), self.log_scale.exp())


def pairs():
    return [tuple(row.split(3)) for row in rows(48).tensors[0]]

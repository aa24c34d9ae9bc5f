"""A GAN for 8×8 digits, as two phases, with a score of its samples and a callback that draws some."""

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import softplus

from parallel_trainer import Event

NOISE, PIXELS, WHITE = 16, 64, 16


def stack(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, 256), nn.LeakyReLU(0.2), nn.Linear(256, 256), nn.LeakyReLU(0.2), nn.Linear(256, outputs)]


class Gan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(*stack(NOISE, PIXELS), nn.Sigmoid())
        self.critic = nn.Sequential(*stack(PIXELS, 1))

    def draw(self, count: int) -> Tensor:
        return self.generator(self.generator[0].weight.new_empty(count, NOISE).normal_())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """For the metric: as many samples as there are real images."""
        return {"samples": self.draw(len(images)), "real": images.flatten(1) / WHITE}


def critic_loss(model: Gan, images: Tensor, target: Tensor) -> dict:
    real = (images.flatten(1) / WHITE).requires_grad_()
    on_real, on_fake = model.critic(real)[:, 0], model.critic(model.draw(len(real)).detach())[:, 0]
    (slope,) = torch.autograd.grad(on_real.sum(), real, create_graph=True)
    return {
        "scores": softplus(-on_real) + softplus(on_fake),
        "penalty": 0.1 * slope.square().sum(1),
        "log": {"fooled": on_fake > 0},
    }


def generator_loss(model: Gan, images: Tensor, target: Tensor) -> Tensor:
    return softplus(-model.critic(model.draw(len(images)))[:, 0])


def told_apart(outputs: dict[str, Tensor], targets: Tensor) -> dict[str, Tensor]:
    """How often an image's nearest neighbour is of its own kind, real or drawn. At 0.5 nothing tells them apart."""

    def accuracy(drawn: Tensor, real: Tensor) -> Tensor:
        both = torch.cat([drawn, real])
        nearest = torch.cdist(both, both).fill_diagonal_(torch.inf).argmin(1)
        return ((nearest < len(drawn)) == (torch.arange(len(both)) < len(drawn))).float().mean()

    real = outputs["real"]
    independent_pixels = real.gather(0, torch.rand_like(real).argsort(0))
    return {"": accuracy(outputs["samples"], real), "baseline": accuracy(independent_pixels, real)}


def save_samples(event: Event, model: Gan) -> None:
    if event.kind == "fold":
        grid = model.draw(100).detach().view(10, 10, 8, 8).permute(0, 2, 1, 3).reshape(80, 80)
        Image.fromarray((255 * grid).byte().numpy()).resize((480, 480)).save(event.run / f"samples-{event.label}.png")

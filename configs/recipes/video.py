"""For video.yaml: a model of single frames, and a predictive-corrective one of about the same size."""

from torch import Tensor, nn

from parallel_trainer import ModelInfo, PredictiveCorrective

WIDTH = 16


def stem() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, WIDTH, 4, stride=2, padding=1), nn.GroupNorm(1, WIDTH), nn.ReLU())


def block() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(WIDTH, 2 * WIDTH, 3, stride=2, padding=1), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten()
    )


def single_frame(info: ModelInfo) -> nn.Module:
    return nn.Sequential(stem(), block(), nn.Dropout(0.1), nn.Linear(2 * WIDTH, info.outputs))


class Corrective(nn.Module):
    """Reads a whole frame when it starts anew, and otherwise only what has changed in it."""

    def __init__(self, info: ModelInfo) -> None:
        super().__init__()
        self.stem = stem()
        self.memory = PredictiveCorrective(init=block(), update=block())
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(2 * WIDTH, info.outputs))

    def forward(self, frames: Tensor, state: tuple[Tensor, ...] | None = None) -> tuple[Tensor, tuple[Tensor, ...]]:
        features, state = self.memory(self.stem(frames.flatten(0, 1)).unflatten(0, frames.shape[:2]), state)
        return self.head(features), state

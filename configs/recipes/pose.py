"""For pose.yaml: generated figures, and a model that finds joints as the centres of heat maps."""

import torch
from torch import Tensor, nn

Fields = dict[str, Tensor]


class Generated(torch.utils.data.Dataset):
    """Four spots of different brightness on noise. One joint in ten is hidden, and marked as not valid."""

    def __init__(self, rows: int = 200, size: int = 32) -> None:
        self.joints = 2 + torch.rand(rows, 4, 2) * (size - 4)
        self.valid = (torch.rand(rows, 4) > 0.1).index_fill(1, torch.tensor(0), True)
        x, y = (torch.arange(size) - self.joints[..., None]).square().div(-4).exp().unbind(2)
        brightness = torch.tensor([-4.0, -2.0, 2.0, 4.0]) * self.valid
        self.images = torch.einsum("nj,njy,njx->nyx", brightness, y, x) + torch.randn(rows, size, size) / 10

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> tuple[Fields, Fields]:
        return {"image": self.images[row]}, {"joints": self.joints[row], "valid": self.valid[row]}


class Heatmaps(nn.Module):
    def __init__(self, joints: int, stride: int = 1, width: int = 24) -> None:
        super().__init__()
        self.stride = 2 * stride
        layers = [nn.AvgPool2d(stride), nn.Conv2d(1, width, 4, 2, 1), nn.GroupNorm(4, width), nn.ReLU()]
        for reach in (1, 2):
            layers += [nn.Conv2d(width, width, 3, 1, reach, reach), nn.GroupNorm(4, width), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Conv2d(width, joints, 1))

    def forward(self, image: Tensor, targets: Fields | None) -> dict[str, Tensor | tuple[Tensor, Tensor]]:
        logits = self.layers(image[:, None])
        log_heat = logits.flatten(2).log_softmax(2).view_as(logits)
        heat = log_heat.exp()
        ys, xs = ((torch.arange(length).to(heat) + 0.5) * self.stride - 0.5 for length in heat.shape[2:])
        joints = torch.stack([heat.sum(2) @ xs, heat.sum(3) @ ys], dim=2)
        if targets is None or not self.training:
            return {"joints": joints, "confidence": heat.amax((2, 3))}
        truth = targets["joints"]
        valid = targets.get("valid", torch.ones_like(truth[..., 0]))
        near_x, near_y = (
            (axis - truth[..., [at]]).div(self.stride).square().neg().softmax(2) for at, axis in enumerate((xs, ys))
        )
        losses = {
            "heat": -torch.einsum("njyx,njy,njx->nj", log_heat, near_y, near_x),
            "position": (joints - truth).abs().mean(2) / 10,
        }
        return {name: ((loss * valid).sum(), valid.sum()) for name, loss in losses.items()}

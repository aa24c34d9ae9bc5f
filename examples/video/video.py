"""An ImageNet ResNet-18 that is fine-tuned on frames: alone, or with a predictive-corrective last stage."""

import copy
from collections import OrderedDict

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from parallel_trainer import ModelInfo, PredictiveCorrective

FEATURES = 512


class Block(nn.Module):
    """Its layers have the names of the published weights."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18(zoom: int) -> tuple[nn.Module, nn.Module]:
    """Return the pretrained network in two parts: up to its last stage, and from there to the pooled features.

    `zoom` enlarges small frames, whose objects would be far smaller than those of ImageNet.
    """
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64), relu=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1)
    )
    for stage, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, FEATURES)], 1):
        layers[f"layer{stage}"] = nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
    network = nn.Sequential(OrderedDict(zoom=nn.Upsample(scale_factor=zoom, mode="bilinear"), **layers))
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    network.load_state_dict({name: value for name, value in weights.items() if not name.startswith("fc.")})
    return network[:-1], nn.Sequential(network[-1], nn.AdaptiveAvgPool2d(1), nn.Flatten())


def single_frame(info: ModelInfo, zoom: int = 1) -> nn.Module:
    stem, top = resnet18(zoom)
    return nn.Sequential(OrderedDict(stem=stem, top=top, head=nn.Linear(FEATURES, info.outputs)))


class Corrective(nn.Module):
    """The last stage reads a whole frame when it starts anew, and its twin reads what has changed since."""

    def __init__(self, info: ModelInfo, zoom: int = 1) -> None:
        super().__init__()
        self.stem, top = resnet18(zoom)
        self.top = PredictiveCorrective(init=top, update=copy.deepcopy(top))
        self.head = nn.Linear(FEATURES, info.outputs)

    def forward(self, frames: Tensor, state: tuple[Tensor, ...] | None = None) -> tuple[Tensor, tuple[Tensor, ...]]:
        features, state = self.top(self.stem(frames.flatten(0, 1)).unflatten(0, frames.shape[:2]), state)
        return self.head(features), state

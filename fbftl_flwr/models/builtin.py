"""The papers' architectures, each ending in a map of at least 4x4 on 32x32 images."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _conv_norm(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_conv_norm(inputs, outputs, stride=stride),
            nn.ReLU(inplace=True),
            *_conv_norm(outputs, outputs),
        )
        self.shortcut = nn.Sequential(
            *(_conv_norm(inputs, outputs, 1, stride) if stride > 1 else [])
        )

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.branch(inputs)
        return outputs.add_(self.shortcut(inputs)).relu_()


def resnet18(channels: int) -> nn.Module:
    """With a 3x3 stem: the ImageNet stem would leave Grad-CAM a 1x1 map."""
    layers = [*_conv_norm(channels, 64), nn.ReLU(inplace=True)]
    for inputs, outputs, stride in ((64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)):
        layers += [ResidualBlock(inputs, outputs, stride), ResidualBlock(outputs, outputs, 1)]
    return nn.Sequential(*layers)


def vgg16(channels: int) -> nn.Module:
    """With BatchNorm, which a learning rate of 0.1 needs, and without the last two pools."""
    layers: list[nn.Module] = []
    for stage, (width, depth) in enumerate(((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))):
        for _ in range(depth):
            layers += [*_conv_norm(channels, width), nn.ReLU(inplace=True)]
            channels = width
        if stage < 3:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
    return nn.Sequential(*layers)


class InstanceNorm(nn.GroupNorm):
    """GroupNorm with a group for each channel. On a CPU, with channels last, its own kernel takes
    18 times as long as BatchNorm's does on one image at a time."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels)

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.is_cpu or torch.compiler.is_exporting():
            return super().forward(inputs)
        weight, bias, images = self.weight, self.bias, inputs.split(1)
        return torch.cat([F.batch_norm(one, None, None, weight, bias, True) for one in images])


def convnet(channels: int) -> nn.Module:
    """The network of Dataset Condensation (Zhao et al. 2021)."""
    layers: list[nn.Module] = []
    for inputs in (channels, 128, 128):
        layers += [
            nn.Conv2d(inputs, 128, 3, padding=1),
            InstanceNorm(128),
            nn.ReLU(inplace=True),
            nn.AvgPool2d(2, ceil_mode=True),
        ]
    return nn.Sequential(*layers)


def cnn3(channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 16), (16, 32), (32, 64)):
        # Pooling first gives the same values as ReLU first, for a quarter of the ReLU's work.
        layers += [*_conv_norm(inputs, outputs), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    return nn.Sequential(*layers)


def lenet(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, 6, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(6, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
    )


@dataclass(frozen=True)
class Architecture:
    network: Callable[[int], nn.Module]
    grid: int
    head_layers: int
    hidden: tuple[int, ...] = (256, 128, 64)


ARCHITECTURES = {
    "resnet18": Architecture(resnet18, grid=1, head_layers=4),
    "vgg16": Architecture(vgg16, grid=1, head_layers=4),
    "convnet": Architecture(convnet, grid=4, head_layers=4),
    "cnn3": Architecture(cnn3, grid=4, head_layers=2, hidden=(128, 64, 64)),
    "lenet": Architecture(lenet, grid=5, head_layers=3, hidden=(120, 84, 84)),
}

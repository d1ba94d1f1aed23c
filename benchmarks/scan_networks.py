"""The small classifiers that `bench_scan.py` trains. Each takes pixels in [0, 1]."""

from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self, features: list[nn.Module], head: list[nn.Module]) -> None:
        super().__init__()
        self.features, self.head = nn.Sequential(*features), nn.Sequential(*head)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.features((pixels - 0.5) / 0.25))


def lenet(channels: int, side: int, classes: int = 10) -> Classifier:
    """The network of Flower's PyTorch quick start."""
    features = [nn.Conv2d(channels, 6, 5), nn.MaxPool2d(2), nn.ReLU()]
    features += [nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU()]
    head = [nn.Flatten(), nn.Linear(16 * (side // 4 - 3) ** 2, 120), nn.ReLU()]
    head += [nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)]
    return Classifier(features, head)


def pooled(channels: int, side: int, classes: int = 10) -> Classifier:
    """Four convolutions with BatchNorm, averaged over the image as in a ResNet."""
    features = []
    for outputs, stride in ((16, 2), (32, 1), (48, 2), (64, 1)):
        convolution = nn.Conv2d(channels, outputs, 3, stride, 1, bias=False)
        features += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
        channels = outputs
    return Classifier(features, [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)])

"""Classifiers in the shapes that users write."""

import torch
import torch.nn.functional as F
from torch import nn


class QuickStart(nn.Module):
    """Two convolutions, a `view`, and three linear layers."""

    def __init__(self, classes=10):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5)
        self.pool = nn.MaxPool2d(2)
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 60), nn.Linear(60, 40), nn.Linear(40, classes)

    def forward(self, x):
        x = self.pool(F.relu(self.conv2(self.pool(F.relu(self.conv1(x))))))
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x.view(-1, 400))))))


class LogProbabilities(QuickStart):
    def forward(self, x):
        return F.log_softmax(super().forward(x), dim=1)


class Probabilities(QuickStart):
    def forward(self, x):
        return super().forward(x).softmax(dim=1)


class WithFeatures(QuickStart):
    def forward(self, x):
        return super().forward(x), x


class Branching(QuickStart):
    def forward(self, x):
        return super().forward(x if x.sum() >= 0 else -x)


class SkipAroundHead(QuickStart):
    def forward(self, x):
        return super().forward(x) + x.flatten(1)[:, :10]


def first_layer_frozen():
    network = QuickStart()
    network.conv1.requires_grad_(False)
    return network


def all_frozen():
    return QuickStart().requires_grad_(False)


def five_classes():
    return QuickStart(5)


def convolutional_head():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Conv2d(8, 10, 1), nn.Flatten())
    )


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(1024, 20), nn.Tanh(), nn.Linear(20, 10))


def transformer():
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(32, 8, 1, 10, embed_dim=16, depth=2, num_heads=2)


def fit(network, pixels, labels, epochs=12):
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(epochs):
        for index in torch.randperm(len(labels)).split(64):
            optimiser.zero_grad()
            F.cross_entropy(network(pixels[index]), labels[index]).backward()
            optimiser.step()
    return network.eval()

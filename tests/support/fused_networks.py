"""Tiny networks whose operations lack a first or a second derivative."""

import torch
from torch import nn


def torchvision_transformer():
    from torchvision.models.vision_transformer import VisionTransformer

    network = VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=10)
    nn.init.normal_(network.heads.head.weight)
    return network


def around(layer):
    return nn.Sequential(nn.Conv2d(1, 4, 4, 4), layer, nn.Flatten(), nn.Linear(256, 10))


def hard_gates():
    return around(nn.Sequential(nn.Hardswish(), nn.Conv2d(4, 4, 1), nn.Hardsigmoid(inplace=True)))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x


class DoubledWithGradient(Doubled):
    """As a compiled extension is: its backward pass has no derivative of its own."""

    @staticmethod
    def backward(context, gradient):
        return Doubled.apply(gradient)


class Extension(nn.Module):
    def forward(self, x):
        return DoubledWithGradient.apply(x)


class Detached(nn.Module):
    def forward(self, x):
        return x.detach()


def without_second_derivative():
    return around(Extension())


def without_gradient():
    return around(Detached())

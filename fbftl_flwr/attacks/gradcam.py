"""Grad-CAM (Selvaraju et al. 2017)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fbftl_flwr.methods.description import setting
from fbftl_flwr.models.transfer import TransferModel


def threshold() -> Any:
    return setting(0.7, "The Grad-CAM threshold; lower gives larger masks.", ge=0, lt=1)


def grad_cam(model: TransferModel, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Heat maps for `labels`, of shape (N, 1, H, W) and spanning [0, 1], and which were flat.

    A flat map is replaced by a cone around the image's centre, so that tau still gives a mask.
    """
    with torch.enable_grad():
        layer, features = model.backbone.with_map(pixels)
        if layer is None:
            return _cone(pixels).repeat(len(pixels), 1, 1, 1), torch.ones_like(labels).bool()
        (slopes,) = torch.autograd.grad(
            model.head(features).gather(1, labels[:, None]).sum(), layer
        )
    maps, gradient = (model.backbone.as_map(each).float() for each in (layer.detach(), slopes))
    heat = (gradient.mean(dim=(2, 3), keepdim=True) * maps).sum(dim=1, keepdim=True)
    heat = F.interpolate(heat.relu(), pixels.shape[-2:], mode="bilinear")
    low, high = heat.amin(dim=(2, 3), keepdim=True), heat.amax(dim=(2, 3), keepdim=True)
    flat = high - low <= 1e-5 * high
    scaled = (heat - low) / (high - low).clamp_min(1e-30)
    return torch.where(flat, _cone(pixels), scaled), flat.flatten()


def _cone(pixels: Tensor) -> Tensor:
    rows, columns = (
        torch.linspace(-1, 1, side, device=pixels.device) for side in pixels.shape[-2:]
    )
    radius = torch.hypot(rows[:, None], columns[None, :])
    return (radius.max() - radius) / (radius.max() - radius.min())

"""Sharing a machine's GPUs among worker processes."""

import os

import torch

from fbftl_flwr.runtime.compute import pick_device
from fbftl_flwr.runtime.gpu import fault_of


def cards_for(device: str) -> list[str]:
    """The working GPUs that the setting allows, as `CUDA_VISIBLE_DEVICES` names them."""
    if (first := pick_device(device)).type == "cpu":
        return []
    indices = [first.index] if ":" in device else range(torch.cuda.device_count())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    names = visible.split(",") if visible else [str(n) for n in range(torch.cuda.device_count())]
    return [names[index].strip() for index in indices if fault_of(index) is None]

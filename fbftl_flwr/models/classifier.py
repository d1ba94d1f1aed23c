"""Someone else's classifier as a `TransferModel` that computes the same logits."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fbftl_flwr.models.head_finding import Reshape, Step, find_head
from fbftl_flwr.models.transfer import TransferModel, mlp
from fbftl_flwr.models.whole_backbone import HeadMarker, WholeBackbone
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.runtime.errors import InputError, brief

HIDDEN = (256, 128, 64)
HEAD_LAYERS = 2
# How far the split model's logits may lie from the network's, as a share of the largest.
TOLERANCE = 1e-3


class OwnHead(nn.Sequential):
    """`own_names` says where the network kept each layer that has weights."""

    classes: int
    own_names: dict[str, str]


class TwoLogits(nn.Module):
    """For a network with one output, which is the log-odds of the second class."""

    def forward(self, odds: Tensor) -> Tensor:
        return torch.cat([torch.zeros_like(odds), odds], dim=1)


def whole_model(
    network: nn.Module,
    image_shape: Sequence[int],
    *,
    mean: Sequence[float] = (0.0,),
    std: Sequence[float] = (1.0,),
    **preprocessing: Any,
) -> TransferModel:
    """Takes a network of images over."""
    unsplit = WholeBackbone(network.float(), mean=mean, std=std, **preprocessing)
    return split_off_head(unsplit, image_shape)


def split_off_head(unsplit: WholeBackbone, image_shape: Sequence[int]) -> TransferModel:
    """If the network's head cannot be told apart, all of it is the backbone.

    A last softmax or sigmoid is left out, since training and the attacks need logits.
    """
    network = unsplit.eval().network
    unsplit.channels_last = False
    unsplit.to(next(network.parameters(), unsplit.mean).device)
    first, second = unsplit.probe(5, image_shape).split([3, 2])
    with torch.no_grad(), threads(1):
        try:
            expected = unsplit(second)
        except Exception as error:  # A user's model can raise anything.
            raise InputError(
                f"it cannot take inputs of shape {tuple(unsplit.inputs(first).shape[1:])}; set "
                f"model.input_size ({brief(error, 160)})"
            ) from error
        model = TransferModel(unsplit, _head([], expected.shape[1]))
        with suppress(Exception):  # The network may use its head in ways that a split breaks.
            steps = find_head(network, lambda: unsplit.run(first))
            model = _split(unsplit, steps, second, expected)
        _prefer_channels_last(model, second)
        if expected.shape[1] == 1:
            model.head.append(TwoLogits())
            setattr(model.head, "classes", 2)  # noqa: B010
        assert isinstance(model.backbone, WholeBackbone)
        model.backbone.find_map(image_shape)
    model.fixed = {name for name, value in model.named_parameters() if not value.requires_grad}
    return model.eval()


def _split(
    unsplit: WholeBackbone, steps: list[Step], pixels: Tensor, expected: Tensor
) -> TransferModel:
    backbone = copy.deepcopy(unsplit)
    for step in steps:
        if step.name and step.layer is not None:
            backbone.network.set_submodule(step.name, HeadMarker(step.layer, step.after.shape[1:]))
    model = TransferModel(backbone, _head(steps, expected.shape[1])).eval()
    if not _close(model(pixels), expected):
        raise ValueError("the split model computes something else")
    last = [repr(step.layer).lower() for step in steps[-1:]]
    if any(("softmax" in text or "sigmoid" in text) and "log" not in text for text in last):
        del model.head[-1]
    return model


def _head(steps: Sequence[Step], classes: int) -> OwnHead:
    head = OwnHead()
    head.classes, head.own_names = classes, {}
    if steps and (first := steps[0].before) is not None and first.ndim > 2:
        head.append(Reshape(first.shape[1:]))  # Embeddings are kept flat.
    for step in steps:
        assert step.layer is not None
        if step.name:
            head.own_names[str(len(head))] = step.name
        head.append(step.layer)
    if steps and steps[-1].after.ndim != 2:
        head.append(Reshape([classes]))
    return head


def _prefer_channels_last(model: TransferModel, pixels: Tensor) -> None:
    """It is faster, but breaks a network that flattens with `view`."""
    expected = model.backbone(pixels)
    with suppress(Exception):
        model.backbone.set_channels_last(True)
        if _close(model.backbone(pixels), expected):
            return
    model.backbone.set_channels_last(False)


def _close(actual: Tensor, expected: Tensor) -> bool:
    error = (actual - expected).abs().max() if actual.shape == expected.shape else torch.inf
    return bool(error <= TOLERANCE * expected.abs().max())


def for_classes(model: TransferModel, classes: int, head_layers: int | None, width: int) -> bool:
    """Give the model a head for so many classes, if it lacks one or `head_layers` asks for a new
    one. `width` is that of its embeddings. True if its own head is kept as it is."""
    head = model.head
    new: tuple[str, ...]
    if head_layers is None and model.classes == classes:
        return True
    linear = [index for index, layer in enumerate(head) if isinstance(layer, nn.Linear)]
    if head_layers is None and linear and isinstance(head, OwnHead):
        old = head[last := linear[-1]]
        assert isinstance(old, nn.Linear)
        while len(head) > last:
            del head[-1]
        head.append(nn.Linear(old.in_features, classes))
        head.classes, new = classes, (f"head.{last}.",)
    elif head_layers is None and len(head):  # A last convolution, whose outputs serve as features.
        head.extend(added := mlp([model.classes, *HIDDEN[: HEAD_LAYERS - 1], classes]))
        setattr(head, "classes", classes)  # noqa: B010
        new = tuple(f"head.{index}." for index in range(len(head) - len(added), len(head)))
    else:
        model.head, new = (
            mlp([width, *HIDDEN[: (head_layers or HEAD_LAYERS) - 1], classes]),
            ("head.",),
        )
    model.fixed = {name for name in model.fixed if not name.startswith(new)}
    return False


def own_state(model: TransferModel) -> dict[str, Tensor]:
    """The model's arrays, not copied, under the names that its network gave them."""
    return model.backbone.own_state() | own_head_state(model)


def own_head_state(model: TransferModel) -> dict[str, Tensor]:
    """The layers that we added are called `head.N`."""
    own_names = model.head.own_names if isinstance(model.head, OwnHead) else {}
    return {
        f"{own_names.get(index, f'head.{index}')}.{name}": value
        for index, layer in model.head.named_children()
        for name, value in layer.state_dict().items()
    }

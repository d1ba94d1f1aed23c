"""A network that returns a feature map, and so has no head."""

from typing import Any

from torch import Tensor, nn

from fbftl_flwr.models.whole_backbone import as_map

FLAT_MAP_ADVICE = (
    "ends in a 1x1 map on images of this size, where Grad-CAM is flat; raise model.input_size, "
    "or use a model with fewer strides"
)


class MapOutput(nn.Module):
    """Presents a network's last features as (batch, channels, height, width)."""

    wraps_inner = True

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, inputs: Tensor) -> Tensor:
        output: Any = getattr(self.inner, "forward_features", self.inner)(inputs)
        features: Tensor = output["map"] if isinstance(output, dict) else output
        if getattr(self.inner, "output_fmt", None) == "NHWC":
            return features.permute(0, 3, 1, 2)
        return as_map(features) if features.ndim == 3 else features

"""Plain forms of the fused operations that have no second derivative."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Unfused(TorchFunctionMode):
    """Holds for one thread. PyTorch's own switch for attention would reach the other threads."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return PLAIN.get(func, func)(*args, **(kwargs or {}))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query)
    attended: Tensor = torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]
    return attended


def _multi_head_attention(*arguments: Any, **options: Any) -> Any:
    """Asking for the weights takes it off its fused path."""
    options["need_weights"] = True
    return F.multi_head_attention_forward(*arguments, **options)


def _hard_sigmoid(values: Tensor, inplace: bool = False) -> Tensor:
    gate = F.relu6(values + 3) / 6
    return values.copy_(gate) if inplace else gate


PLAIN: dict[object, Callable[..., Any]] = {
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _multi_head_attention,
    F.hardsigmoid: _hard_sigmoid,
}

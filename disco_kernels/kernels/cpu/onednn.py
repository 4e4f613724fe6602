"""Products through oneDNN, which PyTorch ships but does not use for ``F.linear`` in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_available(dtype: torch.dtype) -> bool:
    return torch.backends.mkldnn.is_available() and (
        dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    product = torch.ops.mkldnn._linear_pointwise.default
    return [
        product(x, weight.contiguous(), None if bias is None else bias.contiguous(), "none", [], "")
        for weight, bias in zip(weights, biases, strict=True)
    ]

"""Products through oneDNN, which PyTorch ships but does not use for ``F.linear`` in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...compat import onednn_has_bfloat16, onednn_linear


def is_available(dtype: torch.dtype) -> bool:
    return torch.backends.mkldnn.is_available() and (
        dtype == torch.float32 or (dtype == torch.bfloat16 and onednn_has_bfloat16())
    )


def linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    return [
        onednn_linear(x, weight.contiguous(), None if bias is None else bias.contiguous())
        for weight, bias in zip(weights, biases, strict=True)
    ]

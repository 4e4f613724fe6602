"""The definition of the QKV op."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..qkv import Epilogue, OptionalTriple, Triple


def qkv_steer(x: Tensor, weights: Triple, biases: OptionalTriple, epilogue: Epilogue) -> Triple:
    """Projects ``x [batch, tokens, hidden]`` to q, k and v, each ``[batch, tokens, heads, head_dim]``."""
    return steer_and_rotate(project(x, weights, biases), epilogue)


def project(x: Tensor, weights: Triple, biases: OptionalTriple) -> Triple:
    return F.linear(x, weights[0], biases[0]), F.linear(x, weights[1], biases[1]), F.linear(x, weights[2], biases[2])


def steer_and_rotate(projected: Triple, epilogue: Epilogue) -> Triple:
    """Applies the epilogue to three ``[batch, tokens, heads * head_dim]`` projections, rounding once at the end."""
    head_dim, cos, sin, offsets, slots = epilogue
    dtype = projected[0].dtype
    wide = torch.promote_types(dtype, torch.float32)
    if cos is not None and sin is not None:
        cos, sin = cos.unsqueeze(2).to(wide), sin.unsqueeze(2).to(wide)
    results = []
    for part, (y, table) in enumerate(zip(projected, offsets, strict=True)):
        y = y.unflatten(-1, (y.shape[-1] // head_dim, head_dim))
        if table is not None:
            y = y + look_up(table, slots).to(wide)
        if part < 2 and cos is not None and sin is not None:
            y = rotate(y, cos, sin)
        results.append(y.to(dtype))
    return results[0], results[1], results[2]


def look_up(table: Tensor, slots: Tensor | None) -> Tensor:
    """The table's entry for each slot, and zeros for a slot outside it."""
    if slots is None:
        return table[0]
    inside = slots.clamp(0, table.shape[0] - 1)
    return torch.where((inside == slots)[..., None, None], table[inside], 0.0)


def rotate(y: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE as LLaMA and Gemma lay it out: coordinate j turns with coordinate j + head_dim / 2."""
    low, high = y.chunk(2, dim=-1)
    return torch.cat((torch.addcmul(low * cos, high, sin, value=-1), torch.addcmul(high * cos, low, sin)), dim=-1)

"""The definition of the QKV op."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..qkv import Epilogue, OptionalTriple, Triple


def qkv_steer(x: Tensor, weights: Triple, biases: OptionalTriple, epilogue: Epilogue) -> Triple:
    """Projects ``x [batch, tokens, hidden]`` to q, k and v, each ``[batch, tokens, heads, head_dim]``."""
    return steer_and_rotate(project(x, weights, biases), epilogue, in_place=not torch.is_grad_enabled())


def project(x: Tensor, weights: Triple, biases: OptionalTriple) -> Triple:
    return F.linear(x, weights[0], biases[0]), F.linear(x, weights[1], biases[1]), F.linear(x, weights[2], biases[2])


def steer_and_rotate(projected: Triple, epilogue: Epilogue, in_place: bool = False) -> Triple:
    """Applies the epilogue to three ``[batch, tokens, heads * head_dim]`` projections, rounding once at the end.

    ``in_place`` says that nobody else holds the projections.
    """
    head_dim, cos, sin, offsets, slots = epilogue
    dtype = projected[0].dtype
    wide = torch.promote_types(dtype, torch.float32)
    angles = None if cos is None or sin is None else rotation(cos, sin, wide)
    results = []
    for part, (y, table) in enumerate(zip(projected, offsets, strict=True)):
        y = y.view(y.shape[0], y.shape[1], y.shape[2] // head_dim, head_dim)
        if table is not None:
            offset = look_up(table, slots)
            y = y.add_(offset) if in_place and offset.dtype is dtype is wide else y + offset.to(wide)
        if part < 2 and angles is not None:
            y = rotate(y, *angles)
        results.append(y if y.dtype == dtype else y.to(dtype))
    return results[0], results[1], results[2]


def look_up(table: Tensor, slots: Tensor | None) -> Tensor:
    """The table's entry for each slot, and zeros for a slot outside it."""
    if slots is None:
        return table[0]
    inside = slots.clamp(0, table.shape[0] - 1)
    return torch.where((inside == slots)[..., None, None], table[inside], 0.0)


def add_offset(x: Tensor, table: Tensor, slots: Tensor | None) -> Tensor:
    """Steers ``x [batch, tokens, heads * width]`` outside the projection, rounding once."""
    return (x + look_up(table, slots).flatten(-2)).to(x.dtype)


def rotation(cos: Tensor, sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """``[batch, tokens, head_dim // 2]`` angles as the two factors that ``rotate`` takes."""
    cos, sin = torch.cat((cos, cos, -sin, sin), dim=-1).to(dtype).unsqueeze(2).chunk(2, dim=-1)
    return cos, sin


def rotate(y: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """RoPE as LLaMA and Gemma lay it out: coordinate j rotates with coordinate j + head_dim / 2."""
    return torch.addcmul(y * cos, y.roll(y.shape[-1] // 2, -1), signed_sin)

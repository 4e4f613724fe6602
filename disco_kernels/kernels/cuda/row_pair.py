"""Launches the kernels that are built on csrc/row_pair.cuh."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..cards import is_aligned
from . import nvrtc

C_TYPES = {
    torch.bfloat16: "BFloat16",
    torch.float16: "Float16",
    torch.float32: "float",
    torch.int32: "int",
    torch.int64: "Size",
}
_WARPS = 4  # small blocks spread evenly over the processors


def launch(
    name: str,
    x: Tensor,
    weights: Sequence[Tensor],
    pairs: int,
    macros: Mapping[str, int | str],
    arguments: Sequence[Tensor | int | None],
) -> None:
    """The kernel receives ``x`` and the weights, then their row strides, then ``arguments``."""
    matrices = [t if t.stride(1) == 1 else t.contiguous() for t in (x.flatten(0, -2), *weights)]
    rows, hidden = matrices[0].shape
    vector = 16 // x.element_size()
    # Beyond 4 tokens a warp's arithmetic, not memory, sets the pace; more tokens become more blocks.
    tokens = rows if rows <= 2 else 4
    shared: dict[str, int | str] = {
        "Element": C_TYPES[x.dtype],
        "HIDDEN": hidden,
        "TOKENS": tokens,
        "VECTOR": vector if hidden % vector == 0 and all(map(is_aligned, matrices)) else 1,
        "THREADS": 32 * _WARPS,
    }
    grid = (-(-rows // tokens), -(-pairs // _WARPS))
    nvrtc.launch(name, {**shared, **macros}, grid, x.device, [*matrices, *(t.stride(0) for t in matrices), *arguments])

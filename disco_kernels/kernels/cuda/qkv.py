"""Launcher for csrc/qkv_steer.cu."""

import torch
from torch import Tensor

from .. import addresses
from ..plans import planned
from ..qkv import Epilogue, FlatEpilogue, OptionalTriple, Outputs, Triple
from . import row_pair
from .row_pair import C_TYPES


@planned
def qkv_steer(x: Tensor, weights: Triple, biases: OptionalTriple, epilogue: Epilogue, out: Outputs) -> None:
    batch, tokens, _ = x.shape
    flat = FlatEpilogue.of(epilogue, biases, out)
    q_pairs, kv_pairs = weights[0].shape[0] // 2, weights[1].shape[0] // 2
    macros: dict[str, int | str] = {
        **addresses.MACROS,
        "Offset": C_TYPES[flat.offset_dtype],
        "Angle": C_TYPES[x.dtype if flat.cos is None else flat.cos.dtype],
        "Slot": C_TYPES[torch.int32 if flat.slots is None else flat.slots.dtype],
        "HALF": epilogue.head_dim // 2,
        "Q_PAIRS": q_pairs,
        "KV_PAIRS": kv_pairs,
    }
    arguments = [
        *flat.biases, *flat.offsets, flat.slot_count, flat.slots, *flat.slot_strides,
        flat.cos, flat.sin, *flat.angle_strides, *out, batch * tokens, tokens,
    ]  # fmt: skip
    row_pair.launch("qkv_steer", x, weights, q_pairs + 2 * kv_pairs, macros, arguments)

"""Launcher for the CPU's epilogue of the QKV op."""

from collections.abc import Sequence

from torch import Tensor

from ..layer import Norm
from ..qkv import NONE, Epilogue, FlatEpilogue, Outputs, Triple, broadcast_strides
from .layer import launch_by_rows, norm_arguments, readable
from .native import buffer


def steer_and_rotate(projected: Triple, epilogue: Epilogue, out: Outputs) -> None:
    run_epilogue(projected, (None, None, None), epilogue, out, False)


def run_epilogue(
    sources: Sequence[Tensor], norms: Sequence[Norm | None], epilogue: Epilogue, out: Outputs, from_cache: bool
) -> None:
    flat, (batch, tokens, heads, head_dim) = FlatEpilogue.of(epilogue, NONE, out), out.q.shape
    cos, sin, *tables = map(readable, (flat.cos, flat.sin, *flat.offsets))
    sources, parts = [source.contiguous() for source in sources], [0] * 21
    for i, (source, target, table, norm) in enumerate(zip(sources, out, tables, norms, strict=False)):
        parts[7 * i : 7 * i + 7] = (
            buffer(source),
            buffer(target),
            source.shape[-1],
            buffer(table),
            *norm_arguments(norm),
        )
    launch_by_rows(
        "steer_and_rotate", batch * tokens, 2 * heads * head_dim, tokens, head_dim,
        buffer(out.slot_mapping), from_cache,
        flat.slot_count, buffer(flat.slots), *flat.slot_strides, buffer(cos), buffer(sin), *broadcast_strides(cos),
        *parts,
    )  # fmt: skip

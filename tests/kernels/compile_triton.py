"""Compiles every Triton configuration for one card: ``python -m tests.kernels.compile_triton 90``.

It is a program of its own because a process that has loaded Triton's interpreter cannot compile.
"""

import json
import sys
from functools import partial

import torch

from disco_kernels.kernels import cards
from disco_kernels.kernels.triton import qkv
from tests.kernels.offline import compiling_for
from tests.ops.qkv_cases import kernel_arguments, make_case

LLAMA = {"hidden": 4096, "heads": 4, "kv_heads": 1, "head_dim": 128}
GEMMA = {"hidden": 3584, "heads": 2, "kv_heads": 1, "head_dim": 256, "slots": "token"}
AWKWARD = {"hidden": 584, "heads": 3, "kv_heads": 1, "head_dim": 96, "biases": "qkv", "slots": "row"}


def qkv_launches(card):
    """Yields a name, the kind of load that a tuned shape must get, and the launch."""
    for dtype, shape in [
        (torch.bfloat16, LLAMA),
        (torch.bfloat16, GEMMA),
        (torch.float16, AWKWARD),
        (torch.float32, LLAMA),
    ]:
        x, weights, biases, epilogue, out = kernel_arguments(make_case(**shape, dtype=dtype, device="cpu"))
        tuned = shape is not AWKWARD and dtype != torch.float32
        for _, tile in qkv.tiles_for(card, dtype):
            if tile.load != "tma" or tile.columns % shape["head_dim"] == 0:
                launch = partial(qkv.qkv_steer, x, weights, biases, epilogue, out, tile)
                yield f"qkv {tile} {dtype} {shape}", tile.load if tuned else None, launch
        projected = tuple(t.flatten(2) for t in out[:3])
        yield f"epilogue {dtype} {shape}", None, partial(qkv.steer_and_rotate, projected, epilogue, out)


def qkv_lengths():
    for tokens in range(1, 201):
        case = make_case(1, tokens, dtype=torch.bfloat16, offsets=["", "q", "qv"][tokens % 3], device="cpu")
        qkv.qkv_steer(*kernel_arguments(case))


def main(capability):
    card = next(card for card in (cards.A100, cards.A6000, cards.H100) if card.capability == capability)
    report = {"limit": card.shared_memory, "kernels": [], "compilations": {}}
    for name, expects, launch in [*qkv_launches(card)]:
        with compiling_for(card) as compiled:
            launch()
        for kernel in compiled.values():
            loads = [load for load in ("cp.async.bulk.tensor", "cp.async.cg") if load in kernel.ptx]
            sizes = {"shared": kernel.shared_memory, "registers": kernel.registers, "stack": kernel.stack}
            report["kernels"].append({"name": name, "expects": expects, "loads": loads, **sizes})
    if card is cards.H100:
        for sweep in (qkv_lengths,):
            with compiling_for(card) as compiled:
                sweep()
            report["compilations"][sweep.__name__] = len(compiled)
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))

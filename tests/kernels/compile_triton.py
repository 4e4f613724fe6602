"""Compiles every Triton configuration for one card: ``python -m tests.kernels.compile_triton 90``.

It is a program of its own because a process that has loaded Triton's interpreter cannot compile.
"""

import json
import sys
from functools import partial

import torch

from disco_kernels.kernels import cards, tiles
from disco_kernels.kernels.attention import Attention, HeadOffsets, Layout, Rotary, Scoring
from disco_kernels.kernels.layer import Norm
from disco_kernels.kernels.triton import attention, head_norm, layer, qkv, vocabulary
from disco_kernels.kernels.vocabulary import Head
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
        for tile in tiles.candidates(card, qkv.case_of(x, weights, shape["head_dim"]))[:1]:
            if tile:
                launch = partial(qkv.qkv_steer, x, weights, biases, epilogue, out, tile)
                yield f"qkv {tile} {dtype} {shape}", tile.load if tuned else None, launch
        projected = tuple(t.flatten(2) for t in out[:3])
        yield f"epilogue {dtype} {shape}", None, partial(qkv.steer_and_rotate, projected, epilogue, out)


def attention_launches(card):
    def index(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    padded = Layout(None, index(2, 1), index(2, 512).bool(), index(2))
    paged = Layout(key_count=index(2), block_table=index(2, 8))
    packed = Layout(query_starts=index(3), key_starts=index(3), block_table=index(2, 8), max_queries=99)
    bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
    cases = [  # dtype, head_dim, softcap, queries, keys a row or page, layout, steered
        (bf16, 128, 0.0, 512, 512, Layout(), False),
        (bf16, 256, 50.0, 512, 512, Layout(), False),
        (bf16, 256, 50.0, 512, 128, packed, False),
        (bf16, 128, 0.0, 512, 64, packed, False),
        (bf16, 128, 0.0, 1, 64, paged, False),
        (bf16, 256, 50.0, 1, 512, Layout(key_count=index(2), cache_rows=index(2)), True),
        (fp16, 256, 50.0, 512, 512, padded, True),
        (fp16, 96, 0.0, 512, 128, packed, True),
        (bf16, 256, 0.0, 512, 1, packed, False),
        (fp16, 32, 0.0, 512, 512, padded, False),
        (fp16, 64, 0.0, 1, 24, paged, True),
        (fp32, 256, 50.0, 512, 128, packed, True),
    ]
    for number, (dtype, head_dim, softcap, queries, keys, layout, steered) in enumerate(cases):
        q, k = torch.empty(2, queries, 16, head_dim, dtype=dtype), torch.empty(2, keys, 8, head_dim, dtype=dtype)
        offsets = HeadOffsets(q[:, 0].float(), k[:, 0].float(), index(1, 16).bool(), index(2, 8).bool())
        rotary = Rotary(*torch.empty(2, 512, head_dim // 2), interleaved=dtype == fp16)
        call = Attention(Scoring(0.1, softcap, -1, 0), layout, *((offsets, rotary) if steered else ()))
        expects = None if number > 5 else "tma" if card.has_tma and queries > 1 else "pointer"
        yield f"attention {dtype} {head_dim} {queries} ({number})", expects, partial(attention.attend, q, k, k, call)
        if queries == 1:
            yield (
                f"append ({number})",
                None,
                partial(attention.append, q, k[:, :1], k[:, :1], k, k, layout, call.rotary),
            )


def decode_step_launches(card):
    """As a CUDA graph makes them, with the cache and offsets found by address."""
    x, weights, biases, epilogue, out = kernel_arguments(make_case(**GEMMA, dtype=torch.bfloat16, device="cpu"))
    index, addresses = torch.zeros(10, 4, dtype=torch.int32), torch.zeros(6, dtype=torch.int64)[1:]
    out = out._replace(kv_rows=index[:, 0].clone(), addresses=addresses)
    for tile in tiles.candidates(card, qkv.case_of(x, weights, 256))[:1]:
        if tile.load != "tma" or tile.columns == 256:
            yield f"qkv by address {tile}", tile.load, partial(qkv.qkv_steer, x, weights, biases, epilogue, out, tile)
    cache, layout = (
        torch.empty(1, 64, 1, 256, dtype=x.dtype),
        Layout(index[:, 0], block_table=index, addresses=addresses),
    )
    call = Attention(Scoring(0.1, 50.0, -1, 0), layout)
    yield "attention by address", "pointer", partial(attention.attend, out.q.view(10, 1, 2, 256), cache, cache, call)
    norm = Norm(x[0, 0], 1e-6, 1.0)
    yield "head norms", None, partial(head_norm.norm_and_rotate, out.q, out.k, (norm, norm), epilogue, out)
    for update, before in (None, None), (x, None), (x, norm):
        yield "add_norm", None, partial(layer.add_norm, x, update, before, norm)
    yield "add_offset", None, partial(layer.add_offset, x, addresses, index[:, 0].clone())
    for activation in ("SILU", "GELU_TANH"):
        yield activation, None, partial(layer.gate, x, x, activation)


def vocabulary_launches(card):
    bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
    cases = [  # dtype, rows, hidden, vocabulary, softcap, scaled, top_k, with a target
        (bf16, 256, 3584, 256_000, 30.0, False, 5, True),
        (bf16, 256, 4096, 128_256, 0.0, True, 5, True),
        (bf16, 256, 4096, 128_256, 0.0, False, 0, False),
        (bf16, 8, 3584, 256_000, 30.0, False, 5, True),
        (fp16, 256, 580, 32_001, 30.0, True, 32, True),
        (fp32, 256, 576, 49_152, 30.0, True, 5, True),
    ]
    for number, (dtype, rows, hidden, size, softcap, scaled, top_k, compared) in enumerate(cases):
        x, weight = torch.empty(rows, hidden, dtype=dtype), torch.empty(size, hidden, dtype=dtype)
        head, target = Head(weight, softcap, torch.empty(size) if scaled else None), torch.empty(1, size)
        expects = None if number > 3 else "tma" if card.has_tma and rows > 16 else "pointer"
        yield (
            f"summary ({number})",
            expects,
            partial(vocabulary.summarise, x, head, top_k, target if compared else None),
        )
        narrow = torch.empty(1, 1, dtype=dtype), torch.empty(size, 1, dtype=dtype)
        yield f"gradient ({number})", None, partial(vocabulary.cross_entropy_and_gradient, *narrow, softcap, target)


def attention_lengths():
    for tokens in range(1, 201):
        q = torch.empty(1, tokens, 2, 64, dtype=torch.bfloat16)
        for queries in (q, q[:, :1]):
            attention.attend(queries, q, q, Attention(Scoring(0.1, 0.0, tokens // 2, 0)))


def qkv_lengths():
    for tokens in range(1, 201):
        case = make_case(1, tokens, dtype=torch.bfloat16, offsets=["", "q", "qv"][tokens % 3], device="cpu")
        qkv.qkv_steer(*kernel_arguments(case))


def main(capability):
    card = next(card for card in (cards.A100, cards.A6000, cards.H100) if card.capability == capability)
    report = {"limit": card.shared_memory, "kernels": [], "compilations": {}}
    subjects = qkv_launches, attention_launches, decode_step_launches, vocabulary_launches
    for name, expects, launch in (each for launches in subjects for each in launches(card)):
        with compiling_for(card) as compiled:
            launch()
        for kernel in compiled.values():
            loads = [load for load in ("cp.async.bulk.tensor", "cp.async.cg") if load in kernel.ptx]
            sizes = {"shared": kernel.shared_memory, "registers": kernel.registers, "spills": kernel.loop_spills}
            report["kernels"].append({"name": name, "expects": expects, "loads": loads, **sizes})
            expects = None  # a second kernel only combines results
    if card is cards.H100:
        for sweep in (qkv_lengths, attention_lengths):
            with compiling_for(card) as compiled:
                sweep()
            report["compilations"][sweep.__name__] = len(compiled)
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))

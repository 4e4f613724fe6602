"""Attention by the textbook formula, one sequence at a time, with the offsets added to q and v beforehand."""

import torch

from tests.support import DEVICE, assert_as_accurate


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def indices(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def rotary_tables(positions, width):
    angles = torch.rand(positions, width // 2) * 6.28
    return {"rotary_cos": angles.cos().to(DEVICE), "rotary_sin": angles.sin().to(DEVICE)}


def random_offsets(kind, sequences, heads, kv_heads, head_dim):
    rows = (sequences,) if kind == "each" else ()
    offsets = {"q_offset": normal(*rows, heads, head_dim), "v_offset": normal(*rows, kv_heads, head_dim)}
    masks = {"q_mask": normal(*rows, heads) > -0.5, "v_mask": normal(kv_heads) > -0.5}
    return {"none": {}, "shared": offsets, "masked": offsets | masks, "each": offsets | masks}[kind]


def rotated(x, positions, rotary_cos, rotary_sin, rotary_interleaved=False, **_):
    """``x [tokens, heads, head_dim]``."""
    width = 2 * rotary_cos.shape[1]
    cos, sin = (table[positions.clamp(min=0), None].to(x.dtype) for table in (rotary_cos, rotary_sin))
    low, high = (
        (slice(0, width, 2), slice(1, width, 2))
        if rotary_interleaved
        else (slice(width // 2), slice(width // 2, width))
    )
    y = x.clone()
    y[..., low], y[..., high] = x[..., low] * cos - x[..., high] * sin, x[..., high] * cos + x[..., low] * sin
    return y


def textbook(*arguments):
    _, weights, v = textbook_parts(*arguments)
    return torch.einsum("hqk,khd->qhd", weights, v)


def textbook_parts(q, k, v, dtype, options, sequence=0, positions=None):
    """The masked scores, weights and steered values of one sequence, with every step in ``dtype``."""
    q, k, v = (tensor.to(dtype) for tensor in (q, k, v))
    own = torch.arange(len(q), device=q.device) + len(k) - len(q)

    def offset(part):
        vector, mask = options[f"{part}_offset"], options.get(f"{part}_mask")
        vector = (vector[sequence] if vector.ndim == 3 else vector).to(dtype)
        return vector if mask is None else vector * (mask[sequence] if mask.ndim == 2 else mask)[:, None]

    if options.get("q_offset") is not None:
        shift = offset("q").expand(q.shape)
        q = q + (
            rotated(shift, own if positions is None else positions, **options) if "rotary_cos" in options else shift
        )
    if options.get("v_offset") is not None:
        v = v + offset("v")
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (options.get("softmax_scale") or q.shape[-1] ** -0.5)
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    left, right = options.get("window_size", (-1, -1))
    right = 0 if options.get("causal") else right
    ahead = torch.arange(len(k), device=q.device) - own[:, None]
    if (slopes := options.get("alibi_slopes")) is not None:
        scores = scores - (slopes[sequence] if slopes.ndim == 2 else slopes).to(dtype)[:, None, None] * ahead.abs()
    seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    weights = scores.masked_fill(~seen, torch.finfo(dtype).min).softmax(-1) * seen
    return scores.masked_fill(~seen, -torch.inf), weights, v


def assert_right(out, sequences, options, positions=None):
    """``sequences`` holds each one's q, k and v, and ``out`` their queries' results in order."""
    plain, truth = (
        torch.cat([textbook(*qkv, dtype, options, i, positions and positions[i]) for i, qkv in enumerate(sequences)])
        for dtype in (out.dtype, torch.float64)
    )
    assert_as_accurate(out.reshape(truth.shape), plain, truth, 3 if options.get("softcap") else 2)


def scattered_into_pages(rows, page):
    """For ``[(k, v), ...]``: caches full of NaN but for those keys, and the block table."""
    pages = max(1, *(-(-len(k) // page) for k, _ in rows))
    table = torch.randperm(len(rows) * pages).view(len(rows), pages).to(DEVICE, torch.int32)
    caches = [rows[0][0].new_full((len(rows) * pages, page, *rows[0][0].shape[1:]), torch.nan) for _ in range(2)]
    for index, row in enumerate(rows):
        key = torch.arange(len(row[0]), device=DEVICE)
        for cache, tensor in zip(caches, row, strict=True):
            cache[table[index, key // page].long(), key % page] = tensor
    return *caches, table

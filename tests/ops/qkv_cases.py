"""Random inputs for the QKV op, and its result by the textbook formula."""

import torch

from tests.support import DEVICE, assert_as_accurate


def make_case(
    batch=2, tokens=5, hidden=64, heads=4, kv_heads=2, head_dim=32, dtype=torch.float32,
    biases="", offsets="qv", slots=None, rope=True, device=DEVICE,
):  # fmt: skip
    def normal(*shape, dtype=dtype):
        return torch.randn(shape).to(device, dtype)

    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    case = {"x": normal(batch, tokens, hidden), "head_dim": head_dim}
    case |= {f"{part}_weight": normal(count * head_dim, hidden) * hidden**-0.5 for part, count in counts.items()}
    case |= {f"{part}_bias": normal(counts[part] * head_dim) for part in biases}
    table = (3,) if slots else ()
    case |= {f"{part}_offset": normal(*table, counts[part], head_dim, dtype=torch.float32) for part in offsets}
    if slots:
        shape = {"token": (batch, tokens), "row": (batch, 1), "column": (1, tokens)}[slots]
        case["slots"] = torch.randint(-1, 3, shape, device=device, dtype=torch.int32)
    if rope:
        angles = torch.rand(batch if slots else 1, tokens, head_dim // 2).repeat(1, 1, 2) * 6.28
        case |= {"cos": angles.cos().to(device, dtype), "sin": angles.sin().to(device, dtype)}
    return case


def textbook(case, dtype):
    """Hooks on three Linear layers, then Transformers' RoPE, all in one dtype."""
    results = []
    for part in "qkv":
        bias, offset = case.get(f"{part}_bias"), case.get(f"{part}_offset")
        y = torch.nn.functional.linear(
            case["x"].to(dtype), case[f"{part}_weight"].to(dtype), None if bias is None else bias.to(dtype)
        )
        y = y.view(*y.shape[:-1], y.shape[-1] // case["head_dim"], case["head_dim"])
        if offset is not None:
            if "slots" in case:
                offset = torch.cat([offset, torch.zeros_like(offset[:1])])[case["slots"]]
            y = y + offset.to(dtype)
        if part != "v" and "cos" in case:
            low, high = y.chunk(2, -1)
            y = (
                y * case["cos"].to(dtype)[..., None, :]
                + torch.cat([-high, low], -1) * case["sin"].to(dtype)[..., None, :]
            )
        results.append(y)
    return results


def assert_right(results, case):
    dtype = case["x"].dtype
    for actual, plain, truth in zip(results, textbook(case, dtype), textbook(case, torch.float64), strict=True):
        assert actual.dtype == dtype
        assert_as_accurate(actual, plain, truth)


def kernel_arguments(case):
    """What a launcher takes, with outputs full of NaN so that an unwritten element shows."""
    from disco_kernels.kernels.qkv import Epilogue, Outputs

    head_dim = case["head_dim"]
    weights, biases, offsets = (tuple(case.get(f"{p}_{kind}") for p in "qkv") for kind in ("weight", "bias", "offset"))
    offsets = tuple(t if t is None or t.ndim == 3 else t[None] for t in offsets)
    cos, sin = (case[name][..., : head_dim // 2] if name in case else None for name in ("cos", "sin"))
    out = Outputs.empty(case["x"], [len(weight) for weight in weights], head_dim)
    for tensor in out[:3]:
        tensor.fill_(float("nan"))
    return case["x"], weights, biases, Epilogue(head_dim, cos, sin, offsets, case.get("slots")), out

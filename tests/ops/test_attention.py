import functools
import importlib.util
import inspect
import itertools
import sys
from unittest import mock

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import disco_kernels as dk
from disco_kernels.kernels.attention import Attention, HeadOffsets, Layout, Rotary, Scoring
from disco_kernels.kernels.reference import dense_attention
from disco_kernels.ops import choice
from tests.ops.attention_cases import (
    assert_right,
    indices,
    normal,
    random_offsets,
    rotary_tables,
    rotated,
    scattered_into_pages,
    textbook,
)
from tests.support import DEVICE, DTYPES, TRITON, assert_same

ops = dk.ops
has_flash_attn = pytest.mark.skipif(importlib.util.find_spec("flash_attn_2_cuda") is None, reason="needs flash-attn")
OURS = ["torch", TRITON, "auto"]
our_backends = pytest.mark.parametrize("backend", OURS)
every_backend = pytest.mark.parametrize(
    "backend", [*OURS, "stand-in", pytest.param("flash-attn", marks=[pytest.mark.gpu, has_flash_attn])], indirect=True
)


class StandIn:
    """The flash-attn package as our unsteered reference, with the rules by which FlashAttention 2 reads a window."""

    def __init__(self):
        self.grouped = []  # for each call, whether it would read a group's keys once
        for name in "flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache":
            setattr(self, name, functools.partial(self.call, getattr(ops, name)))

    def call(self, function, q, k, v, *, causal, window_size, **options):
        assert max(window_size) < 2**31
        pages = 1 if options.get("block_table") is None else options["block_table"].shape[1]
        queries, keys = options.get("max_seqlen_q", q.shape[1]), options.get("max_seqlen_k", pages * k.shape[1])
        left, right = (-1 if side >= keys else side for side in window_size)
        right = 0 if causal and queries > 1 else right
        self.grouped.append(queries == 1 and left < 0 and right < 0)
        return function(q, k, v, window_size=(left, keys if right < 0 <= left else right), **options, backend="torch")


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", package := StandIn())
    route = importlib.reload(importlib.import_module("disco_kernels.kernels.flash_attn"))
    with mock.patch.object(choice, "require"):
        yield package
    choice.remembered.cache_clear()
    del sys.modules[route.__name__], sys.modules["disco_kernels.kernels"].flash_attn


@pytest.fixture
def backend(request):
    if request.param != "stand-in":
        return request.param
    request.getfixturevalue("stand_in")
    return "flash-attn"


def is_real_flash_attn(backend):
    return backend == "flash-attn" and not isinstance(choice.require, mock.Mock)


SCORING = st.fixed_dictionaries(
    {
        "causal": st.booleans(),
        "window_size": st.sampled_from([(-1, -1), (-1, -1), (3, 0), (70, -1), (0, 0), (5, 2), (-1, 4)]),
        "softcap": st.sampled_from([0.0, 2.0, 50.0, 100.0]),
        "softmax_scale": st.sampled_from([None, 0.7]),
    }
)
HEADS = st.tuples(st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)]), st.sampled_from([32, 40, 64, 96, 128, 256]))
STEERING = st.tuples(
    st.sampled_from(["none", "shared", "masked", "each"]), st.sampled_from([None, "half", "interleaved"])
)
LENGTHS = st.sampled_from([1, 2, 7, 33, 65, 150])
common = {"options": SCORING, "shape": HEADS, "steering": STEERING, "dtype": st.sampled_from(DTYPES)}


def prepared(backend, options, shape, steering, dtype, lengths):
    """Each sequence's q, k and v, and the options with the steering in them."""
    torch.manual_seed(0)
    assume(not is_real_flash_attn(backend) or dtype != torch.float32)
    (heads, kv_heads), head_dim = shape
    if dtype == torch.float32:  # its tiles are a quarter of the size, and the interpreter is slow
        lengths = [(-(-queries // 3), -(-keys // 3)) for queries, keys in lengths]
    sequences = [
        (2 * normal(queries, heads, head_dim, dtype=dtype), *normal(2, keys, kv_heads, head_dim, dtype=dtype))
        for queries, keys in lengths
    ]
    options = options | random_offsets(steering[0], len(lengths), heads, kv_heads, head_dim)
    if steering[1] and steering[0] != "none":
        interleaved = steering[1] == "interleaved"
        options |= rotary_tables(800, 16 if interleaved else head_dim) | {"rotary_interleaved": interleaved}
    return sequences, options


@every_backend
@given(batch=st.integers(1, 2), queries=LENGTHS, keys=st.none() | LENGTHS, **common)
def test_func_matches_float64(backend, batch, queries, keys, **drawn):
    sequences, options = prepared(backend, **drawn, lengths=[(queries, keys or queries)] * batch)
    q, k, v = map(torch.stack, zip(*sequences, strict=True))
    assert_right(ops.flash_attn_func(q, k, v, **options, backend=backend), sequences, options)


@every_backend
@given(
    lengths=st.lists(st.tuples(LENGTHS | st.just(0), LENGTHS | st.just(0)), min_size=1, max_size=3),
    page=st.sampled_from([None, None, 1, 24, 256]),
    **common,
)
def test_varlen_matches_float64(backend, lengths, page, **drawn):
    assume(not is_real_flash_attn(backend) or (page in (None, 256) and min(map(min, lengths)) > 0))
    sequences, options = prepared(backend, **drawn, lengths=lengths)
    q, k, v = map(torch.cat, zip(*sequences, strict=True))
    counts = [[len(sequence[part]) for sequence in sequences] for part in range(2)]
    table = None
    if page:
        k, v, table = scattered_into_pages([sequence[1:] for sequence in sequences], page)
    starts = [indices([0, *itertools.accumulate(each)]) for each in counts]
    out = ops.flash_attn_varlen_func(q, k, v, *starts, *map(max, counts), **options, block_table=table, backend=backend)
    assert_right(out, sequences, options)


@every_backend
@given(
    queries=st.sampled_from([1, 1, 3, 70]),
    filled=st.lists(LENGTHS | st.just(0), min_size=1, max_size=3),
    storage=st.sampled_from(["rows", "shuffled", "leftpad", 1, 24, 256]),
    appends=st.booleans(),
    splits=st.sampled_from([0, 1, 3]),
    **common,
)
def test_kvcache_matches_float64_and_reads_only_what_is_filled(
    backend, queries, filled, storage, appends, splits, **drawn
):
    assume(not is_real_flash_attn(backend) or storage not in (1, 24))
    sequences, options = prepared(backend, **drawn, lengths=[(queries, count + queries * appends) for count in filled])
    q, batch = torch.stack([sequence[0] for sequence in sequences]), len(filled)
    new = q.shape[1] * appends
    assume(all(len(k) >= new for _, k, _ in sequences))
    pads = [5 * i + 1 if storage == "leftpad" else 0 for i in range(batch)]
    ends = [pad + len(k) for pad, (_, k, _) in zip(pads, sequences, strict=True)]
    positions = [torch.arange(end - q.shape[1], end, device=DEVICE) for end in ends]
    arguments = {"cache_seqlens": indices(ends) - new, "num_splits": splits}
    if appends:
        arguments |= {name: torch.stack([s[part][-new:] for s in sequences]) for part, name in ((1, "k"), (2, "v"))}

    def cache_of(rows):
        rows = [
            [torch.cat([t.new_full((pad, *t.shape[1:]), torch.nan), t]) for t in row]
            for pad, row in zip(pads, rows, strict=True)
        ]
        torch.manual_seed(1)
        *caches, table = scattered_into_pages(rows, storage if isinstance(storage, int) else max(ends) + 3)
        if storage in ("rows", "leftpad"):
            return *(cache[table[:, 0].long()] for cache in caches), {"cache_leftpad": indices(pads)} if any(
                pads
            ) else {}
        return *caches, {"cache_batch_idx": table[:, 0]} if storage == "shuffled" else {"block_table": table}

    k_cache, v_cache, where = cache_of(
        [[torch.cat([t[: len(t) - new], t[len(t) - new :] * torch.nan]) for t in s[1:]] for s in sequences]
    )
    if appends and "rotary_cos" in options:
        turned = [
            rotated(k[-new:].double(), at, **options).to(k.dtype)
            for (_, k, _), at in zip(sequences, positions, strict=True)
        ]
        if not options["causal"] and options["window_size"] == (-1, -1):
            positions = [at[:1].expand(new) for at in positions]
        sequences = [
            (rotated(query.double(), at, **options), torch.cat([k[:-new], key]), v)
            for (query, k, v), at, key in zip(sequences, positions, turned, strict=True)
        ]
    out = ops.flash_attn_with_kvcache(q, k_cache, v_cache, **arguments, **where, **options, backend=backend)
    assert_right(out, sequences, options, positions)
    torch.testing.assert_close((k_cache, v_cache), cache_of([s[1:] for s in sequences])[:2], equal_nan=True)


@our_backends
@pytest.mark.parametrize("dtype", DTYPES)
def test_huge_scores_under_a_cap_with_one_masked_key(backend, dtype):
    q, k, v = (torch.zeros(1, tokens, 1, 32, dtype=dtype, device=DEVICE) for tokens in (2, 3, 3))
    q[..., 0], k[0, :, 0, 0] = 100, torch.tensor([-60, -60, 60])
    v[0, :, 0, 0] = torch.tensor([1, 3, 1000])
    out = ops.flash_attn_func(q, k, v, softmax_scale=1.0, causal=True, softcap=50.0, backend=backend)
    assert out[0, :, 0, 0].tolist() == pytest.approx([2, 1000]) and out.isfinite().all()


@our_backends
def test_zero_queries_and_a_window_of_4_average_the_positions(backend):
    q, k = torch.zeros(1, 10, 2, 32, device=DEVICE), normal(1, 10, 1, 32)
    v = torch.arange(10.0, device=DEVICE).view(1, 10, 1, 1).expand(k.shape)
    options = {"causal": True, "window_size": (3, 0), "backend": backend}
    assert_same(ops.flash_attn_func(q, k, v, **options)[0, 9], torch.full_like(q[0, 0], 7.5))
    assert_same(
        ops.flash_attn_with_kvcache(q[:, 9:], k, v, cache_seqlens=10, **options)[0, 0], torch.full_like(q[0, 0], 7.5)
    )


@our_backends
@pytest.mark.parametrize("queries", [1, 40])
def test_a_value_offset_on_kv_head_1_moves_only_heads_2_and_3(backend, queries):
    q, (k, v) = normal(1, queries, 4, 32).bfloat16(), normal(2, 1, 40, 2, 32).bfloat16()
    steering = {"v_offset": normal(2, 32), "v_mask": indices([0, 1]).bool(), "q_offset": 0 * normal(4, 32)}
    steered, plain = (ops.flash_attn_func(q, k, v, causal=True, **extra, backend=backend) for extra in (steering, {}))
    assert (steered != plain).flatten(0, 1).any(0).any(-1).tolist() == [False, False, True, True]


@our_backends
def test_a_query_with_no_key_gives_zeros_and_no_offset(backend):
    q, (k, v) = normal(1, 5, 2, 32), normal(2, 1, 2, 2, 32)
    out = ops.flash_attn_func(q, k, v, causal=True, v_offset=normal(2, 32), backend=backend)
    assert not out[0, :3].any() and out[0, 3:].all()
    assert not ops.flash_attn_func(q, k[:, :0], v[:, :0], v_offset=normal(2, 32), backend=backend).any()


@our_backends
def test_a_rotated_offset_equals_steering_before_rope(backend):
    q, k, v, offset, tables = *normal(3, 20, 2, 32), normal(2, 32), rotary_tables(20, 32)
    at = torch.arange(20, device=DEVICE)
    k = rotated(k, at, **tables)
    truth = textbook(rotated(q + offset, at, **tables), k, v, torch.float32, {"causal": True})
    turned = rotated(q, at, **tables)
    out = ops.flash_attn_func(turned[None], k[None], v[None], causal=True, q_offset=offset, **tables, backend=backend)
    assert_same(out[0], truth)


@our_backends
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (3, 2, 1, 0), (1, 0, 2, 3)])
def test_any_strides_and_untouched_inputs(backend, order):
    q, (k, v) = normal(2, 70, 4, 32).half(), normal(2, 2, 70, 2, 32).half()
    options = {"causal": True, **random_offsets("each", 2, 4, 2, 32)}
    moved = [tensor.permute(order).contiguous().permute(order) for tensor in (q, k, v)]
    assert_right(ops.flash_attn_func(*moved, **options, backend=backend), list(zip(q, k, v, strict=True)), options)
    assert all(map(torch.equal, moved, (q, k, v)))


@our_backends
@pytest.mark.parametrize("function", ["func", "varlen", "kvcache"])
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients(backend, function, compiled, monkeypatch):
    monkeypatch.setattr(dense_attention, "_SCORES_AT_ONCE", 300)  # several chunks
    q, k, v = normal(2, 11, 4, 32), normal(2, 9, 2, 32), normal(2, 9, 2, 32)
    options = {"causal": True, "softcap": 2.0, "window_size": (4, 0), "rotary_interleaved": False}
    options |= random_offsets("each", 2, 4, 2, 32) | rotary_tables(9, 32)
    leaves = [tensor.requires_grad_() for tensor in (q, k, v, options["q_offset"], options["v_offset"])]
    starts, lengths = (indices([0, 11, 22]), indices([0, 9, 18])), indices([9, 9])
    call = {
        "func": lambda: ops.flash_attn_func(q, k, v, **options, backend=backend),
        "varlen": lambda: ops.flash_attn_varlen_func(
            q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *starts, 11, 9, **options, backend=backend
        ).view(q.shape),
        "kvcache": lambda: ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, **options, backend=backend),
    }[function]
    out = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)()
    truth, upstream = (
        torch.stack([textbook(q[i], k[i], v[i], torch.float64, options, i) for i in range(2)]),
        normal(*q.shape),
    )
    assert_same(torch.autograd.grad(out, leaves, upstream), torch.autograd.grad(truth, leaves, upstream.double()))


@our_backends
def test_opcheck(backend):
    q, (k, v) = normal(2, 2, 2, 32), normal(2, 2, 6, 1, 32)
    layout, rotary = Layout(context_lens=indices([3, 4])), Rotary(*rotary_tables(6, 32).values())
    call = Attention(Scoring(0.2, 5.0, -1, 0), layout, HeadOffsets(normal(1, 2, 32), normal(1, 1, 32)), rotary)
    arguments = backend, q.clone().requires_grad_(), k, v, *itertools.chain(*call)
    assert torch.library.opcheck(torch.ops.disco_kernels.attention, arguments)
    arguments = backend, q, *normal(2, 2, 2, 1, 32), k.clone(), v.clone(), *layout, *rotary
    assert torch.library.opcheck(torch.ops.disco_kernels.append_to_cache, arguments)


def test_the_references_memory_is_linear_in_the_length(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
            return result

    peaks = []
    for tokens in (1024, 4096):
        q = normal(1, tokens, 1, 32)
        with Largest() as largest:
            ops.flash_attn_func(q, q, q, causal=True, softcap=50.0, backend="torch")
        peaks.append(largest.elements)
    assert peaks[1] <= 4 * peaks[0]


@pytest.mark.parametrize("left", [-1, 3, 8, 2**40])
@pytest.mark.parametrize("padding", [None, [0, 5]])
def test_flash_attn_decodes_a_group_together(stand_in, left, padding):
    q, (k, v) = normal(2, 1, 4, 32), normal(2, 2, 9, 2, 32)
    options = {"causal": True, "window_size": (left, 0), **random_offsets("each", 2, 4, 2, 32)}
    if padding:
        where = {"cache_seqlens": indices([9, 7]), "cache_leftpad": indices(padding)}
        out = ops.flash_attn_with_kvcache(q, k, v, **where, **options, backend="flash-attn")
    else:
        out = ops.flash_attn_func(q, k, v, **options, backend="flash-attn")
    used = slice(5, 7) if padding else slice(None)
    assert_right(out, [(q[0], k[0], v[0]), (q[1], k[1, used], v[1, used])], options)
    assert stand_in.grouped == [True]


@pytest.mark.parametrize("window", [(-1, 4), (1, -1), (1, 6), (2**40, 2**40)])
def test_flash_attn_keeps_a_window_that_is_wider_than_the_keys(stand_in, window):
    q, (k, v) = normal(1, 12, 2, 32), normal(2, 1, 4, 2, 32)
    options = {"window_size": window, **random_offsets("shared", 1, 2, 2, 32)}
    assert_right(ops.flash_attn_func(q, k, v, **options, backend="flash-attn"), [(q[0], k[0], v[0])], options)


@has_flash_attn
@pytest.mark.parametrize("name", [name for name in ops.__all__ if name.startswith("flash")])
def test_signatures_begin_with_flash_attns(name):
    import flash_attn

    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(m, name)).parameters.values()]
        for m in (ops, flash_attn)
    )
    assert ours[: len(theirs)] == theirs


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("function", "change", "error", "cause"),
    [
        ("func", {"dropout_p": 1.0}, ValueError, "dropout_p"),
        ("func", {"dropout_p": 0.1, "backend": "flash-attn"}, ops.BackendUnavailable, "on a CUDA GPU"),
        ("varlen_func", {"alibi_slopes": [0.5] * 4}, TypeError, "alibi_slopes must be a tensor"),
        ("with_kvcache", {"alibi_slopes": zeros(2)}, ValueError, "alibi_slopes has the shape"),
        ("func", {"q": zeros(2, 3, 3, 32)}, ValueError, "3 heads are not a multiple"),
        ("func", {"q": zeros(2, 3, 4, 16)}, ValueError, "width 16"),
        ("func", {"q": zeros(1, 3, 4, 32)}, ValueError, "batch size"),
        ("func", {"q": zeros(3, 4, 32)}, ValueError, r"q must be \[batch"),
        ("func", {"v": zeros(2, 5, 2, 32).half()}, TypeError, "v is torch.float16"),
        ("func", {"softcap": float("nan")}, ValueError, "softcap"),
        ("func", {"softmax_scale": -1}, ValueError, "softmax_scale"),
        ("func", {"window_size": 4}, ValueError, "window_size"),
        ("func", {"v_offset": zeros(4, 32)}, ValueError, "v_offset has the shape"),
        ("func", {"q_mask": zeros(4).bool()}, ValueError, "without q_offset"),
        ("func", {"rotary_cos": zeros(5, 16), "rotary_sin": zeros(5, 16)}, ValueError, "turn nothing"),
        (
            "func",
            {"q_offset": zeros(4, 32), "rotary_cos": zeros(4, 16), "rotary_sin": zeros(4, 16)},
            ValueError,
            "at least 5",
        ),
        ("func", {"backend": "cuda"}, ValueError, "unknown backend"),
        ("func", {"backend": "flash-attn"}, ops.BackendUnavailable, "on a CUDA GPU"),
        ("varlen_func", {"cu_seqlens_q": torch.tensor([0, 4, 2])}, ValueError, "must rise"),
        ("varlen_func", {"cu_seqlens_k": torch.tensor([0, 5, 11])}, ValueError, "must rise"),
        ("varlen_func", {"max_seqlen_q": 2}, ValueError, "a sequence has 3"),
        ("with_kvcache", {"cache_seqlens": torch.tensor([1, 5])}, ValueError, "holds 5 keys"),
        ("with_kvcache", {"cache_seqlens": 5}, ValueError, "holds 5 keys"),
        ("with_kvcache", {"cache_seqlens": None}, ValueError, "together"),
        ("with_kvcache", {"block_table": torch.tensor([[0], [2]])}, ValueError, "block_table points outside"),
        ("with_kvcache", {"cache_batch_idx": torch.tensor([0, -1])}, ValueError, "cache_batch_idx points outside"),
        ("with_kvcache", {"v_offset": zeros(3, 32)}, ValueError, "v_offset"),
        ("with_kvcache", {"backend": "flash-attn"}, ops.BackendUnavailable, "on a CUDA GPU"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_the_cache(function, change, error, cause):
    q, k, new = zeros(2, 3, 4, 32), zeros(2, 5, 2, 32), zeros(2, 1, 2, 32) + 1
    packed = {"q": q.flatten(0, 1), "k": k.flatten(0, 1), "v": k.flatten(0, 1), "max_seqlen_q": 3, "max_seqlen_k": 5}
    arguments = {
        "func": {"q": q, "k": k, "v": k},
        "varlen_func": packed | {"cu_seqlens_q": torch.tensor([0, 3, 6]), "cu_seqlens_k": torch.tensor([0, 5, 10])},
        "with_kvcache": {"q": q, "k_cache": k, "v_cache": k, "k": new, "v": new, "cache_seqlens": 2},
    }[function]
    with pytest.raises(error, match=cause):
        getattr(ops, f"flash_attn_{function}")(**arguments | change)
    assert not k.any()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize(("heads", "head_dim", "softcap"), [(32, 128, 0.0), (16, 256, 50.0)])
class TestRealShapes:
    @pytest.mark.parametrize("steering", ["none", "shared"])
    def test_prefill_with_scores_near_the_cap(self, backend, heads, head_dim, softcap, steering):
        q, (k, v) = 20 * normal(2, 1100, heads, head_dim).bfloat16(), normal(2, 2, 1100, 8, head_dim).bfloat16()
        options = {"causal": True, "softcap": softcap, **random_offsets(steering, 2, heads, 8, head_dim)}
        assert_right(ops.flash_attn_func(q, k, v, **options, backend=backend), list(zip(q, k, v, strict=True)), options)

    def test_a_cuda_graph_follows_the_lengths(self, backend, heads, head_dim, softcap):
        q, (k, v) = normal(2, 1, heads, head_dim).bfloat16(), normal(2, 2, 9000, 8, head_dim).bfloat16()
        lengths, options = indices([1, 1]), {"softcap": softcap}
        ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, **options, backend=backend)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, **options, backend=backend)
        lengths.copy_(indices([8999, 77]))
        graph.replay()
        assert_right(out, [(q[i], k[i, :n], v[i, :n]) for i, n in enumerate([8999, 77])], options)

    def test_128k_tokens_need_only_their_output(self, backend, heads, head_dim, softcap):
        q, k = (torch.randn(1, 2**17, count, head_dim, dtype=torch.bfloat16, device=DEVICE) for count in (heads, 8))
        options, before = {"causal": True, "softcap": softcap}, torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        out = ops.flash_attn_func(q, k, k, **options, backend=backend)
        assert torch.cuda.max_memory_allocated() - before <= 2.1 * q.nbytes
        assert_right(out[0, -2:, :1], [(q[0, -2:, :1], k[0, :, :1], k[0, :, :1])], options)


def test_the_window_may_be_a_tensor():
    q, k, v = normal(3, 1, 8, 2, 16)
    out = ops.flash_attn_func(q, k, v, window_size=torch.tensor([3, 1]))
    assert_right(out, [(q[0], k[0], v[0])], {"window_size": (3, 1)})

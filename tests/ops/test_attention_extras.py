"""FlashAttention's stacked inputs, dropout, ALiBi, log-sum-exp and deterministic gradients."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disco_kernels import ops
from disco_kernels.kernels import explicit_attention
from tests.ops.attention_cases import (
    assert_right,
    indices,
    normal,
    random_offsets,
    rotary_tables,
    scattered_into_pages,
    textbook,
    textbook_parts,
)
from tests.ops.test_attention import common, prepared
from tests.support import TRITON, assert_same

LENGTHS = st.sampled_from([0, 1, 7, 33])


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(explicit_attention, "_SCORES_AT_ONCE", 500)


def varlen(sequences, **options):
    counts = [[len(sequence[part]) for sequence in sequences] for part in range(2)]
    starts = [indices([0, *itertools.accumulate(each)]) for each in counts]
    return ops.flash_attn_varlen_func(
        *map(torch.cat, zip(*sequences, strict=True)), *starts, *map(max, counts), **options
    )


def true_lse(sequences, options):
    """``[heads, tokens]``."""
    scores = [textbook_parts(*qkv, torch.float64, options, i)[0] for i, qkv in enumerate(sequences)]
    return torch.cat([each.logsumexp(-1) for each in scores], dim=1).nan_to_num(neginf=torch.inf).float()


@pytest.mark.parametrize("function", ["func", "varlen", "rows", "pages"])
@given(lengths=st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=3), each=st.booleans(), **common)
def test_alibi_and_the_log_sum_exp_match_float64(function, lengths, each, **drawn):
    if function != "varlen":
        lengths = [(lengths[0][0], lengths[0][1] if function == "func" else keys) for _, keys in lengths]
    sequences, options = prepared("auto", **drawn, lengths=lengths)
    options["alibi_slopes"] = 0.3 * normal(*[len(lengths)] * each, sequences[0][0].shape[1]).abs()
    if function == "varlen":
        out, lse, weights = varlen(sequences, **options, return_attn_probs=True)
        assert weights.shape == (0,)
    elif function == "func":
        out, lse, _ = ops.flash_attn_func(
            *map(torch.stack, zip(*sequences, strict=True)), **options, return_attn_probs=True
        )
    else:
        k, v, table = scattered_into_pages([sequence[1:] for sequence in sequences], 5 if function == "pages" else 40)
        where = {"block_table": table} if function == "pages" else {"cache_batch_idx": table[:, 0]}
        where["cache_seqlens"] = indices([len(keys) for _, keys, _ in sequences])
        q = torch.stack([sequence[0] for sequence in sequences])
        out, lse = ops.flash_attn_with_kvcache(q, k, v, **where, **options, return_softmax_lse=True)
    assert_right(out, sequences, options)
    assert_same(lse if function == "varlen" else lse.transpose(0, 1).flatten(1), true_lse(sequences, options))


@pytest.mark.parametrize("backend", ["auto", TRITON])
def test_two_halves_of_a_cache_merge_by_their_log_sum_exp(backend):
    q, (k, v), new = normal(2, 1, 4, 32), normal(2, 2, 20, 2, 32), normal(2, 2, 1, 2, 32)
    options = random_offsets("each", 2, 4, 2, 32)
    halves = [
        ops.flash_attn_with_kvcache(q, k, v, *added, **where, **options, return_softmax_lse=True, backend=backend)
        for added, where in [((), {"cache_seqlens": 8}), (new, {"cache_seqlens": 19, "cache_leftpad": indices([8, 8])})]
    ]
    outs, lses = map(torch.stack, zip(*halves, strict=True))
    assert_same(k[:, 19:], new[0])
    assert_right((outs * lses.softmax(0).mT[..., None]).sum(0), list(zip(q, k, v, strict=True)), options)


@pytest.mark.parametrize("lengths", [[(20, 30)] * 2, [(20, 30), (17, 9), (3, 130)]], ids=["func", "varlen"])
def test_dropout_and_its_gradients_follow_the_returned_pattern(lengths):
    sequences = [(normal(q, 4, 32), normal(k, 2, 32), normal(k, 2, 32)) for q, k in lengths]
    options = {"causal": True, "window_size": (12, 0), "softcap": 2.0, **random_offsets("each", len(lengths), 4, 2, 32)}
    leaves = [t.requires_grad_() for t in (*itertools.chain(*sequences), options["q_offset"], options["v_offset"])]
    extras = {"dropout_p": 0.25, "return_attn_probs": True}
    if len(set(lengths)) == 1:
        out, _, signed = ops.flash_attn_func(*map(torch.stack, zip(*sequences, strict=True)), **options, **extras)
    else:
        out, _, signed = varlen(sequences, **options, **extras)
    assert signed.shape == (len(lengths), 4, 128, 256 if len(lengths) == 3 else 128)
    assert (signed < 0).sum() / (signed != 0).sum() == pytest.approx(0.25, abs=0.04)
    truths = []
    for index, (queries, keys) in enumerate(lengths):
        _, weights, v = textbook_parts(*sequences[index], torch.float64, options, index)
        padding = (0, signed.shape[3] - keys, 0, 128 - queries)
        assert_same(signed[index].abs().double(), torch.nn.functional.pad(weights, padding))
        truths.append(torch.einsum("hqk,khd->qhd", weights * (signed[index, :, :queries, :keys] > 0) / 0.75, v))
    truth, upstream = torch.cat(truths).view(out.shape).float(), normal(*out.shape)
    assert_same(out, truth)
    assert_same(torch.autograd.grad(out, leaves, upstream), torch.autograd.grad(truth, leaves, upstream))


def test_dropout_follows_the_seed():
    q, outs = normal(1, 9, 2, 16), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append(ops.flash_attn_func(q, q, q, 0.5))
    assert torch.equal(outs[0], outs[1]) and not torch.equal(outs[0], outs[2])


@pytest.mark.parametrize("compiled", [False, True])
def test_deterministic_gradients_are_right_and_repeat(compiled, threads):
    q, k, v = normal(2, 11, 4, 32), normal(2, 9, 2, 32), normal(2, 9, 2, 32)
    options = {"causal": True, **random_offsets("each", 2, 4, 2, 32), **rotary_tables(9, 32)}
    leaves = [tensor.requires_grad_() for tensor in (q, k, v, options["q_offset"], options["v_offset"])]
    attend = (
        torch.compile(ops.flash_attn_func, fullgraph=True, backend="aot_eager") if compiled else ops.flash_attn_func
    )
    truth = torch.stack([textbook(q[i], k[i], v[i], torch.float64, options, i) for i in range(2)])
    first, second = (
        torch.autograd.grad(attend(q, k, v, **options, deterministic=True).square().sum(), leaves) for _ in range(2)
    )
    assert all(map(torch.equal, first, second))
    assert_same(first, torch.autograd.grad(truth.square().sum(), leaves))


@pytest.mark.parametrize("backend", ["auto", TRITON])
@pytest.mark.parametrize("name", ["qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked"])
@pytest.mark.parametrize("slopes", [None, [0.5, 0.1]])
def test_stacked_inputs(backend, name, slopes):
    qkv, starts = normal(2, 7, 3, 2, 32).requires_grad_(), indices([0, 7, 14])
    flat, slopes = qkv.flatten(0, 1), slopes and qkv.new_tensor(slopes)
    inputs = {
        "qkvpacked": (qkv,),
        "kvpacked": (qkv[:, :, 0], qkv[:, :, 1:]),
        "varlen_qkvpacked": (flat, starts, 7),
        "varlen_kvpacked": (flat[:, 0], flat[:, 1:], starts, starts, 7, 7),
    }[name]
    scoring = {"softmax_scale": 0.3, "causal": True, "window_size": (4, 0), "softcap": 2.0, "alibi_slopes": slopes}
    offsets = random_offsets("each", 2, 2, 2, 32)
    out = getattr(ops, f"flash_attn_{name}_func")(*inputs, 0.0, *scoring.values(), **offsets, backend=backend)
    truth = torch.stack([textbook(*qkv[i].unbind(1), torch.float64, scoring | offsets, i) for i in range(2)])
    assert_same(out, truth.float().view(out.shape))
    assert_same(*(torch.autograd.grad(each.square().sum(), qkv) for each in (out, truth)))


def test_a_stack_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match=r"qkv must be \[batch, tokens, 3, heads, head_dim\], not \[1, 4, 2, 2, 8\]"):
        ops.flash_attn_qkvpacked_func(normal(1, 4, 2, 2, 8))

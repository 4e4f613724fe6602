import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from disco_kernels.kernels import cards
from disco_kernels.kernels.vocabulary import LMHead
from disco_kernels.ops import BackendUnavailable, vocabulary
from tests.support import DEVICE, DTYPES, TRITON, assert_as_accurate, needs_triton

BACKENDS = ["torch", TRITON, "auto"]


def textbook(x, head, dtype):
    z = x.to(dtype) @ head.weight.to(dtype).T
    z = z if head.scale is None else z * head.scale.to(dtype)
    z = head.softcap * (z / head.softcap).tanh() if head.softcap else z
    return (z * head.power).to(torch.promote_types(dtype, torch.float32))


def measures(z, top_k, target):
    logs, target = z.log_softmax(-1), target.repeat(len(z) // len(target), 1)
    return torch.cat(
        [z.topk(top_k).values.T, torch.stack([z.logsumexp(-1), -(logs.exp() * logs).sum(1), -(target * logs).sum(1)])]
    )


def case(rows, hidden, size, dtype, softcap=0.0, scaled=False, power=1.0, period=1):
    x, weight = (torch.randn(n, hidden).to(DEVICE, dtype) for n in (rows * period, size))
    scale = (torch.rand(size) + 0.5).to(DEVICE) if scaled else None
    return x, LMHead(weight, softcap, scale, power), (3 * torch.randn(period, size)).softmax(-1).to(DEVICE)


def check(summary, x, head, top_k, target):
    truth = textbook(x, head, torch.float64)
    actual = torch.cat([summary.top_logits.T, torch.stack(summary[2:])])
    plain, factor = measures(textbook(x, head, x.dtype), top_k, target), 3 if head.softcap else 2
    assert_as_accurate(actual, plain, measures(truth, top_k, target), factor)
    worst = (textbook(x, head, x.dtype) - truth).abs().max() * factor + 1e-6 * truth.abs().max()
    assert ((truth.gather(1, summary.top_tokens) - summary.top_logits).abs() <= worst).all()
    assert all(len(set(row)) == top_k for row in summary.top_tokens.tolist())


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=20)
@given(
    st.integers(1, 40), st.sampled_from([16, 50, 128]), st.integers(40, 700), st.sampled_from(DTYPES),
    st.sampled_from([0.0, 8.0]), st.booleans(), st.sampled_from([1.0, 2.5]), st.sampled_from([1, 3, 7]),
    st.sampled_from([0, 1, 5, 12]),
)  # fmt: skip
def test_a_summary_agrees_with_float64(backend, rows, hidden, size, dtype, softcap, scaled, power, period, top_k):
    x, head, target = case(rows, hidden, size, dtype, softcap, scaled, power, period)
    check(vocabulary.summarise(x, head, top_k, target, backend), x, head, top_k, target)


@pytest.mark.parametrize("top_k", [5, 300])
def test_the_chunked_path_over_several_tiles(top_k):
    x, head, target = case(350, 16, 5000, torch.float32, 8.0, True, period=3)
    check(vocabulary.summarise(x, head, top_k, target, "torch"), x, head, top_k, target)


@needs_triton
@pytest.mark.parametrize("card", [cards.A6000, cards.H100])
def test_a_program_that_walks_several_tiles_in_a_partial_group(card, monkeypatch):
    from disco_kernels.kernels.triton import vocabulary as triton

    if DEVICE.type == "cuda" and card.has_tma and not cards.card_of(DEVICE).has_tma:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(triton, "_STRETCHES", 2)
    monkeypatch.setattr(triton, "_GROUP", 2)
    monkeypatch.setattr(triton, "card_of", lambda _: card._replace(num_sms=1))
    x, head, target = case(100, 72, 900, torch.float16, 8.0, True, period=3)
    full = triton.summarise(x, head, 5, target)
    check(full, x, head, 5, target)
    wide = triton.summarise(x, head, 0, None)  # with no lists to keep, the tile is twice as wide
    check(full._replace(log_sum_exp=wide.log_sum_exp, entropy=wide.entropy), x, head, 5, target)


@pytest.mark.parametrize("backend", BACKENDS)
def test_ties_and_huge_logits(backend):
    weight = torch.zeros(300, 16, device=DEVICE)
    weight[[3, 4, 290], 0] = 1
    x = torch.zeros(3, 16, device=DEVICE)
    x[:, 0] = torch.tensor([6000.0, -6000.0, 0.0])
    summary = vocabulary.summarise(x, LMHead(weight), 3, backend=backend)
    assert set(summary.top_tokens[0].tolist()) == {3, 4, 290}
    torch.testing.assert_close(summary.entropy.cpu(), torch.tensor([3.0, 297.0, 300.0]).log())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("softcap", [0.0, 8.0])
def test_the_loss_and_its_gradient(backend, dtype, softcap, monkeypatch):
    monkeypatch.setattr(vocabulary, "rows_at_once", lambda *_: 2)
    x, head, target = case(1, 24, 9000, dtype, softcap, period=3)
    entropy, upstream = torch.special.entr(target).sum(1), torch.tensor([1.0, -2.0, 0.5], device=DEVICE)

    def run(loss, dtype):
        leaf = x.to(dtype, copy=True).requires_grad_()
        values = loss(leaf)
        (values * upstream).sum().backward()
        return values.detach(), leaf.grad

    def plain(leaf):
        return -(target * textbook(leaf, head, leaf.dtype).log_softmax(-1)).sum(1) - entropy

    ours = run(lambda leaf: vocabulary.kl_loss(leaf, head, target, entropy, backend), dtype)
    for results in zip(ours, run(plain, dtype), run(plain, torch.float64), strict=True):
        assert_as_accurate(*results, 3 if softcap else 2)


def test_the_loss_keeps_no_logits_for_the_backward_pass():
    (x, head, target), saved = case(1, 24, 900, torch.float32, period=5), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        vocabulary.kl_loss(x.requires_grad_(), head, target, torch.zeros(5, device=DEVICE))
    assert saved == [x.numel()]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("many", [False, True])
def test_log_probabilities(backend, many):
    x, head, _ = case(15_000 if many and backend != "triton" else 4, 24, 300, torch.float32, 8.0)
    rows, tokens = torch.tensor([[0, 0, 3], [299, 5, 5]], device=DEVICE)
    truth = textbook(x, head, torch.float64).log_softmax(-1)[rows, tokens]
    torch.testing.assert_close(vocabulary.log_probabilities(x, head, rows, tokens, backend), truth.float())


@needs_triton
def test_the_kernel_names_its_limit():
    x, head, _ = case(1, 16, 99, torch.float16)
    with pytest.raises(BackendUnavailable, match="at most 32"):
        vocabulary.summarise(x, head, 33, backend="triton")
    assert vocabulary.summarise(x, head, 33).top_tokens.shape == (1, 33)


@pytest.mark.gpu
def test_a_weight_past_two_billion_elements():
    weight = torch.zeros(2**19 + 128, 4096, dtype=torch.bfloat16, device=DEVICE)
    weight[-1] = 1
    assert vocabulary.summarise(weight[-20:], LMHead(weight), 1, backend="triton").top_tokens[-1] == len(weight) - 1

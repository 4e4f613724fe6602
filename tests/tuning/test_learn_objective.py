"""The parts of ``learn``: its gradient against float64 logits with plain hooks, its memory, and its scaling."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import disco_kernels as dk
from disco_kernels.data.prompts import Example, Prompter
from disco_kernels.patch.steer import unsteered
from disco_kernels.tuning.learning import cpu, objective
from disco_kernels.tuning.learning.plan import Batch, Choice, Plan
from disco_kernels.tuning.learning.validation import scale_within
from disco_kernels.tuning.ranks import Team
from tests.support import DEVICE, hooked, needs_triton, random_steering, tiny_model, tiny_tokenizer, tokens
from tests.tuning.learning_cases import gpt2

PENALTY = 0.7


def example(prompt, answer, seed):
    """They all begin alike, and those with a prompt of one length share it."""
    parts = tokens(4), tokens(prompt, seed=prompt), tokens(answer, seed=100 + seed)
    return Example(torch.cat(parts).tolist(), 4 + prompt)


CHOICES = [
    Choice(example(prompt, good, good), example(prompt, bad, 50 + bad), tokens(echo, seed=echo).tolist())
    for prompt, good, bad, echo in [(3, 5, 2, 6), (30, 1, 9, 1), (9, 20, 20, 0)]
]
UNRELATED = [example(2, 12, 70), example(7, 25, 71)]


def true_gradients(model, vectors, steered):
    model, loss, nats = copy.deepcopy(model).double(), 0, []

    def log_probabilities(example):
        return (
            model(torch.tensor([example.tokens], device=DEVICE)).logits[0, example.answer_start - 1 :].log_softmax(-1)
        )

    def surprise(example):
        answer = example.tokens[example.answer_start :]
        return -log_probabilities(example)[range(len(answer)), answer].mean()

    usual = [log_probabilities(each)[:-1].detach() for each in UNRELATED]
    with steered(model):
        for good, bad, echo in CHOICES:
            loss += F.softplus(surprise(good) - surprise(bad)) + 0.1 * surprise(good)
            if echo:
                loss += 0.25 * F.softplus(3.5 - surprise(Example(good.tokens + echo, len(good.tokens))))
        for each, before in zip(UNRELATED, usual, strict=True):
            nats.append((before.exp() * (before - log_probabilities(each)[:-1])).sum(-1))
    loss, drift = loss / len(CHOICES), torch.cat(nats).mean()
    found = torch.autograd.grad(loss + PENALTY * drift, list(vectors.values()))
    return dict(zip(vectors, found, strict=True)), loss.item(), drift.item()


def gradients(model, vectors, sign=1, first_layer=0):
    with unsteered(model):
        ours = objective.Objective(model, UNRELATED, Team())
        return ours.gradients(vectors, first_layer, Batch(CHOICES, [0, 1], sign), PENALTY)


def small_vectors(model, spaces):
    return {s: (0.1 * v).requires_grad_() for s, v in random_steering(model, spaces=spaces).vectors.items()}


def hooks(vectors, sign=1.0):
    return lambda model: hooked(model, dk.Steering(vectors), **dict.fromkeys(vectors, sign))


def assert_close(ours, truth, tolerance):
    assert ours[1:] == pytest.approx(truth[1:], rel=tolerance)
    for space, gradient in truth[0].items():
        assert (ours[0][space] - gradient).norm() < tolerance * gradient.norm(), space


@pytest.mark.parametrize(
    ("family", "window", "tokens_a_pass", "sign"),
    [
        ("llama", None, 768, 1),
        ("llama", None, 60, -1),
        ("llama", None, 10, 1),
        ("gemma2", 4, 768, -1),
        ("gemma2", 100, 768, 1),
        ("qwen3", 100, 768, 1),
        ("granite", None, 768, 1),
        ("phi3", 100, 768, 1),
    ],
)
def test_the_gradient(monkeypatch, family, window, tokens_a_pass, sign):
    monkeypatch.setattr(objective, "_TOKENS_A_PASS", tokens_a_pass)
    model = tiny_model(family, **{"sliding_window": window} if window else {})
    vectors = small_vectors(model, dk.SPACES)
    assert_close(gradients(model, vectors, sign), true_gradients(model, vectors, hooks(vectors, float(sign))), 1e-3)


def test_the_gradient_on_the_general_route():
    model, vectors = gpt2(), {"mlp_out": (0.3 * torch.randn(2, 1, 32)).requires_grad_()}

    def steered(model):
        for layer, offset in zip(model.transformer.h, vectors["mlp_out"], strict=True):
            layer.mlp.register_forward_hook(lambda *call, offset=offset: call[2] + offset.to(DEVICE))
        return torch.enable_grad()

    assert_close(gradients(model, vectors), true_gradients(model, vectors, steered), 1e-3)


def test_layers_below_the_first_steered_one_get_no_gradient():
    vectors = small_vectors(model := tiny_model(), "qv")
    whole, upper = (gradients(model, vectors, first_layer=layer)[0] for layer in (0, 1))
    assert all(not upper[space][0].any() and torch.equal(upper[space][1], whole[space][1]) for space in "qv")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.filterwarnings("ignore:disco_kernels has no CPU kernels")
def test_products_in_another_type_are_as_accurate_as_a_bfloat16_model(monkeypatch, dtype):
    model = tiny_model().bfloat16()
    vectors = small_vectors(model, "qv")
    truth, plain = true_gradients(model, vectors, hooks(vectors))[0], gradients(model, vectors)[0]
    monkeypatch.setattr(cpu, "_SMALL_WEIGHT", 0)
    ours = gradients(model.to(dtype), vectors)[0]
    assert all((ours[s] - truth[s]).norm() <= 2 * (plain[s] - truth[s]).norm() < 0.4 * truth[s].norm() for s in "qv")


def test_float16_tries_a_smaller_gain_and_then_gives_up(monkeypatch):
    model = tiny_model().half()
    vectors = small_vectors(model, "qv")
    monkeypatch.setattr(objective, "_FLOAT16_GAINS", (1e9, 32.0))
    assert_close(gradients(model, vectors), true_gradients(model, vectors, hooks(vectors)), 0.03)
    monkeypatch.setattr(objective, "_FLOAT16_GAINS", (1e9,))
    with pytest.raises(ValueError, match=r"not finite in torch\.float16"):
        gradients(model, vectors)


def test_a_pass_has_few_tokens_and_fewer_logits_and_shares_prefixes():
    model, rows, lengths = tiny_model(vocab_size=101), [], []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and out.shape[-1:] == (101,):
                rows.append(out.numel() // 101)
            return out

    many = [Choice(example(40 + i, 30, i), example(40 + i, 30, -i - 1), []) for i in range(12)]
    with unsteered(model):
        ours = objective.Objective(model, UNRELATED, Team())
        model.model.embed_tokens.register_forward_hook(lambda _, ids, __: lengths.append(ids[0].numel()))
        with Watching():
            ours.gradients(small_vectors(model, "qv"), 0, Batch(many, [0], 1), 1.0)
    assert max(rows) == 128 and len(lengths) == 2 and max(lengths) <= 768
    assert sum(lengths) <= sum(40 + i + 2 * 29 for i in range(12)) + 2 * 4 + 13


@given(st.floats(1e-4, 10), st.floats(1e-3, 1e6), st.floats(0.5, 5), st.sampled_from([0, 3e-3]), st.floats(0.01, 9))
def test_the_scale_is_always_within_the_limit(limit, size, power, floor, overflow):
    def drift_at(scale):
        return math.inf if scale > overflow else (size * scale**power + floor) * (scale > 1e-7)

    scale, drift = scale_within(drift_at, limit)
    assert drift == drift_at(scale) <= limit


@pytest.mark.parametrize("power", [1.5, 2, 3])
@pytest.mark.parametrize("size", [0.15, 0.3, 5])
def test_the_scale_uses_the_allowance(size, power):
    assert scale_within(lambda scale: size * scale**power, 0.25)[1] >= 0.9 * 0.25


def test_a_plan_deals_every_pair_once_an_epoch_and_uses_every_answer():
    tokenizer = tiny_tokenizer()
    good, bad = ([(f"Q{i}", answer) for i in range(8) for answer in side] for side in ("ab", "x"))
    plan = Plan(tiny_model(), Prompter(tokenizer), dk.Pairs.unpaired(good, bad), None, seed=3)
    batches = [plan.batch(step, 5) for step in range(plan.steps)]
    texts = [[tokenizer.decode(choice.preferred.tokens) for choice in batch.pairs] for batch in batches]
    assert len({text[:-1] for text in texts[4] + texts[5]}) == 8
    for sign, answers in {1: {"a", "b"}, -1: {"x"}}.items():
        assert {t[-1] for own, batch in zip(texts, batches, strict=True) if batch.sign == sign for t in own} == answers


@pytest.mark.parametrize(
    ("answer", "room", "echo"), [("abcdefgh", 99, " abcde"), ("ab", 99, " ab"), ("abc", 2, " a"), ("abc", 0, "")]
)
def test_an_echo_is_the_answers_beginning_and_fits_the_context(answer, room, echo):
    prompter = Prompter(tokenizer := tiny_tokenizer())
    (example,) = prompter.examples(["Q"], [answer])
    model = tiny_model(max_position_embeddings=len(example.tokens) + room)
    choice = Plan(model, prompter, dk.Pairs([dk.Pair("Q", answer, "x")]), None, seed=0).batch(0, 5).pairs[0]
    assert choice.preferred == example and tokenizer.decode(choice.echo) == echo


@needs_triton
def test_the_gradient_through_the_triton_kernels():
    vectors = small_vectors(model := tiny_model(), "qv")
    truth = true_gradients(model, vectors, hooks(vectors))
    assert_close(gradients(dk.patch(model, "triton"), vectors), truth, 1e-3)

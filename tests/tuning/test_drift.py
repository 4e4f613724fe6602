"""Drift, against float64 logits of the unpatched model with plain hooks."""

import copy
import math

import pytest
import torch

import disco_kernels as dk
from disco_kernels.tuning.drift import Drift
from tests.support import DEVICE, hooked, random_steering, tiny_model, tiny_tokenizer
from tests.tuning.learning_cases import TEXT, gpt2


def true_drift(model, examples, steered):
    """``steered(model)`` is a context that steers it."""
    model, nats = copy.deepcopy(model).double(), []
    with torch.no_grad():
        for tokens, start in examples:
            ids = torch.tensor([tokens], device=DEVICE)
            before = model(ids).logits[0, start - 1 : -1].log_softmax(-1)
            with steered(model):
                after = model(ids).logits[0, start - 1 : -1].log_softmax(-1)
            nats.append((before.exp() * (before - after)).sum(-1))
    return float(torch.cat(nats).mean())


def few(drift):
    drift.measured = drift.measured[:5]
    return drift


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
@pytest.mark.parametrize("packed", [True, False])
def test_drift_is_the_kl_of_the_unsteered_model_from_the_steered(family, packed):
    model = tiny_model(family)
    if not packed:
        model.model.layers[0].register_forward_hook(lambda *_: None)
    steering, drift = random_steering(model, spaces=["q", "v", "residual"]), few(Drift(model, tiny_tokenizer()))
    settings = [{"q": 0.5, "v": 0.2}, {"residual": -0.3}]
    found = drift([None, *(steering.at(**each) for each in settings), steering.at(v=0)])
    truth = [true_drift(model, drift.measured, lambda m, s=each: hooked(m, steering, **s)) for each in settings]
    assert min(truth) > 1e-3
    assert found == pytest.approx([0, *truth, 0], rel=1e-3, abs=0)
    assert not hasattr(model.model, "disco_state")


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("tokens", ["prompt", "response"])
def test_a_scope_follows_each_examples_own_prompt(tokens, packed):
    model = tiny_model()
    if not packed:
        model.model.layers[0].register_forward_hook(lambda *_: None)
    steering, drift = random_steering(model), few(Drift(model, tiny_tokenizer(), applying={"tokens": tokens}))
    truth = []
    for example in drift.measured:
        places = torch.arange(len(example.tokens), device=DEVICE)[:, None] - example.answer_start
        where = places < 0 if tokens == "prompt" else places >= -1
        mean = true_drift(model, [example], lambda m, where=where: hooked(m, steering, where, q=0.5, v=0.3))
        truth.append(mean * (len(example.tokens) - example.answer_start))
    assert drift.by_example([steering.at(q=0.5, v=0.3)])[0] == pytest.approx(truth, rel=1e-3)


def test_the_general_route_and_a_short_context():
    model, vectors = gpt2(), torch.zeros(2, 1, 32)
    vectors[1] = torch.randn(32)
    drift, offset = few(Drift(model, tiny_tokenizer(None))), vectors[1].to(DEVICE)
    truth = true_drift(
        model, drift.measured, lambda m: m.transformer.h[1].register_forward_hook(lambda *x: x[2] + offset)
    )
    assert drift([dk.Steering({"residual": vectors}).at(residual=1)]) == pytest.approx([truth], rel=1e-3)


def test_own_texts_are_measured_and_an_open_block_is_ignored():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    steering, drift = random_steering(model), Drift(model, tokenizer, [TEXT])
    assert all(tokenizer.decode(each.tokens[1:]) in TEXT for each in drift.measured)
    truth = true_drift(model, drift.measured, lambda m: hooked(m, steering, v=0.4))
    with dk.steer(model, steering, q=2.0):
        assert drift([steering.at(v=0.4)]) == pytest.approx([truth], rel=1e-3)
    assert drift.digest != Drift(model, tokenizer).digest


@pytest.mark.parametrize("numbers", [None, 100, 700, 2000])
def test_the_training_examples_are_not_the_measured_ones(numbers):
    drift = Drift(tiny_model(), tiny_tokenizer(), numbers and " ".join(map(str, range(numbers))))
    measured, training = ({tuple(each.tokens) for each in part} for part in (drift.measured, drift.training))
    assert measured and len(training) >= 32 and not measured & training


def test_an_overflow_is_infinite_drift():
    model = tiny_model().half()
    steering = dk.Steering({"residual": torch.full((2, 1, 48), 6e4)}).at(residual=1)
    assert few(Drift(model, tiny_tokenizer()))([steering]) == [math.inf]


def test_bad_texts_are_refused():
    with pytest.raises(ValueError, match="no text"):
        Drift(tiny_model(), tiny_tokenizer(), [" "])
    with pytest.raises(ValueError, match="is this its tokenizer"):
        Drift(tiny_model(vocab_size=20), tiny_tokenizer())

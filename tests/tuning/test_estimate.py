import contextlib

import pytest
import torch

import disco_kernels as dk
from disco_kernels.tuning.preference import preference_margins
from tests.support import DEVICE, FAMILIES, assert_same, hooked, random_steering, tiny_model, tiny_tokenizer

TRAINING = [dk.Pair("", "a", "abcd"), dk.Pair("Why?", "So.", "No<eos>"), dk.Pair("How", "Like this", "x")]
VALIDATION = [dk.Pair(f"Q{i}", "So." + "a" * (i % 3), "Not" + "dx"[i % 2]) for i in range(7)]


def text_of(pair, side):
    return f"<bos><turn>user\n{pair.prompt}<end><turn>assistant\n{getattr(pair, side)}"


@torch.no_grad()
def read_one_by_one(model, tokenizer, pairs, side, space):
    """``[pairs, layers, heads, head_dim]`` from hooks on the projections."""
    seen = []
    with contextlib.ExitStack() as hooks:
        for layer in model.model.layers:
            projection = getattr(layer.self_attn, f"{space}_proj")
            hooks.enter_context(projection.register_forward_hook(lambda _, __, y: seen.append(y[0, -1].cpu())))
        for pair in pairs:
            model(tokenizer(text_of(pair, side), add_special_tokens=False, return_tensors="pt").input_ids.to(DEVICE))
    return torch.stack(seen).view(len(pairs), len(model.model.layers), -1, model.config.head_dim).double()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_vectors_and_accuracy_equal_unbatched_hooks(family, padding_side):
    model, tokenizer = tiny_model(family, attention_bias=True), tiny_tokenizer()
    tokenizer.padding_side = padding_side
    steering = dk.estimate(model, tokenizer, iter(TRAINING), validation=VALIDATION, spaces=("q", "k", "v"))
    for space in "qkv":
        means = [read_one_by_one(model, tokenizer, TRAINING, side, space).mean(0) for side in ("positive", "negative")]
        assert_same(steering.vectors[space], (means[0] - means[1]).float())
        right = []
        for own, side in enumerate(("positive", "negative")):
            held_out = read_one_by_one(model, tokenizer, VALIDATION, side, space)
            right.append((held_out - means[own]).norm(dim=-1) < (held_out - means[1 - own]).norm(dim=-1))
        assert_same(steering.accuracy[space], torch.cat(right).float().mean(0))
    assert steering.provenance["training_pairs"] == 3 and steering.geometry.kv_heads == 2


def test_the_model_is_read_unsteered_in_eval_mode_and_left_alone():
    model, tokenizer = tiny_model(attention_dropout=0.5), tiny_tokenizer()
    truth = dk.estimate(model, tokenizer, TRAINING)
    assert not hasattr(model.model, "disco_state") and set(truth.vectors) == {"q", "v"} and not truth.accuracy
    with dk.steer(model.train(), random_steering(model), v=3.0):
        assert_same(dk.estimate(model, tokenizer, TRAINING).vectors, truth.vectors)
    assert all(module.training for module in model.modules())


def test_256_float16_examples_with_a_feature_near_400():
    model, tokenizer = tiny_model(attention_bias=True), tiny_tokenizer()
    model.model.layers[0].self_attn.q_proj.bias.data[0] = 400
    pairs = [dk.Pair(str(i), "abc"[i % 3], "xy"[i % 2]) for i in range(256)]
    vectors = dk.estimate(model.half(), tokenizer, pairs).vectors["q"]
    means = [read_one_by_one(model.double(), tokenizer, pairs, side, "q").mean(0) for side in ("positive", "negative")]
    assert vectors.dtype == torch.float32
    # float16 is spaced by 0.25 near 400.
    torch.testing.assert_close(vectors[0].double(), (means[0] - means[1])[0], rtol=0, atol=0.25)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"pairs": []}, ValueError, "no training pairs"),
        ({"validation": []}, ValueError, "no validation pairs"),
        ({"pairs": [{"prompt": "a"}]}, TypeError, "pair 0 is a dict"),
        ({"pairs": [TRAINING[0], dk.Pair("a", "b", " ")]}, ValueError, "negative answer of training pair 1"),
        ({"pairs": [dk.Pair("a" * 600, "b", "c")]}, ValueError, "beyond the model's context of 512"),
        ({"spaces": ["query"]}, ValueError, "unknown space"),
        ({"spaces": []}, ValueError, "at least one"),
    ],
)
def test_bad_input_names_its_cause(arguments, error, cause):
    model = tiny_model()
    with pytest.raises(error, match=cause):
        dk.estimate(model, tiny_tokenizer(), **{"pairs": TRAINING} | arguments)
    assert not hasattr(model.model, "disco_state")


@pytest.mark.parametrize("family", FAMILIES)
def test_preference_margins_equal_the_models_own_loss(family):
    model, tokenizer = tiny_model(family), tiny_tokenizer()
    steering = random_steering(model)

    def mean_log_probability(pair, side):
        ids = tokenizer(text_of(pair, side), add_special_tokens=False, return_tensors="pt").input_ids.to(DEVICE)
        labels = ids.clone()
        labels[:, : -len(getattr(pair, side))] = -100
        return -model(ids, labels=labels).loss.item()

    with hooked(model, steering, v=0.5):
        truth = [mean_log_probability(pair, "positive") - mean_log_probability(pair, "negative") for pair in VALIDATION]
    with dk.steer(model, steering, v=0.5):
        assert_same(preference_margins(model, tokenizer, VALIDATION), torch.tensor(truth))

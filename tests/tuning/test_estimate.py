import contextlib

import pytest
import torch

import disco_kernels as dk
from disco_kernels.tuning import estimation
from disco_kernels.tuning.examples import encode
from tests.support import DEVICE, FAMILIES, assert_same, editing, hooked, random_steering, tiny_model, tiny_tokenizer

TRAINING = [dk.Pair("", "a", "abcd"), dk.Pair("Why?", "So.", "No<eos>"), dk.Pair("How", "Like this", "x")]
VALIDATION = [dk.Pair(f"Q{i}", "So." + "a" * (i % 3), "Not" + "dx"[i % 2]) for i in range(7)]


def text_of(pair, side):
    return f"<bos><turn>user\n{pair.prompt}<end><turn>assistant\n{getattr(pair, side)}"


@torch.no_grad()
def read_one_by_one(model, tokenizer, pairs, side, space):
    """``[pairs, layers, heads, head_dim]`` from hooks."""
    seen = []
    with contextlib.ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(editing(layer, space, lambda x: seen.append(x[0, -1].cpu()) or x))
        for pair in pairs:
            model(tokenizer(text_of(pair, side), add_special_tokens=False, return_tensors="pt").input_ids.to(DEVICE))
    return torch.stack(seen).view(len(pairs), *random_steering(model, spaces=[space]).vectors[space].shape).double()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_vectors_and_accuracy_equal_unbatched_hooks(family, padding_side):
    model, tokenizer = tiny_model(family, attention_bias=True), tiny_tokenizer()
    tokenizer.padding_side = padding_side
    if padding_side == "right":  # this also sends it through the model's own forward
        model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda _, __, y: y.tanh())
    steering = dk.estimate(model, tokenizer, iter(TRAINING), validation=VALIDATION, spaces=dk.SPACES)
    for space in dk.SPACES:
        means = [read_one_by_one(model, tokenizer, TRAINING, side, space).mean(0) for side in ("positive", "negative")]
        assert_same(steering.vectors[space], (means[0] - means[1]).float())
        right = []
        for own, side in enumerate(("positive", "negative")):
            held_out = read_one_by_one(model, tokenizer, VALIDATION, side, space)
            right.append((held_out - means[own]).norm(dim=-1) < (held_out - means[1 - own]).norm(dim=-1))
        assert_same(steering.accuracy[space], torch.cat(right).float().mean(0))
    assert steering.provenance["positives"] == 3 and steering.geometry.kv_heads == 2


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
        ({"pairs": [{"prompt": "a"}]}, TypeError, r"training pairs: pairs\[0\]"),
        ({"pairs": [TRAINING[0], dk.Pair("a", "b", " ")]}, ValueError, r"training pairs: .*pairs\[1\]"),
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
    bench = dk.Bench(model, tokenizer, [None, steering.at(v=0.5)], 1)
    assert_same(dk.Preference().margins(bench, VALIDATION)[1], torch.tensor(truth))
    assert dk.Preference()(bench, VALIDATION)[1] == [float(margin > 0) for margin in truth]


def test_unequal_classes_are_averaged_apart():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    sides = {"positive": VALIDATION[:2], "negative": VALIDATION[2:]}
    pairs = dk.Pairs.unpaired(*([(pair.prompt, getattr(pair, side)) for pair in some] for side, some in sides.items()))
    positive, negative = (read_one_by_one(model, tokenizer, some, side, "v").mean(0) for side, some in sides.items())
    assert_same(dk.estimate(model, tokenizer, pairs).vectors["v"], (positive - negative).float())


def test_a_hook_on_a_projection_gets_a_batch():
    model, pairs = tiny_model(), [dk.Pair("Why?", "Yes, so.", "No")]
    truth = dk.estimate(model, tiny_tokenizer(), pairs).vectors["v"][0]
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, __, y: 2 * y[:, :, :])
    torch.testing.assert_close(dk.estimate(model, tiny_tokenizer(), pairs).vectors["v"][0], 2 * truth)


def test_examples_are_encoded_a_few_at_a_time(monkeypatch):
    model, tokenizer, sizes = tiny_model(), tiny_tokenizer(), []
    truth = dk.estimate(model, tokenizer, VALIDATION, validation=TRAINING)
    monkeypatch.setattr(estimation, "_CHARACTERS_AT_ONCE", 700)
    monkeypatch.setattr(estimation, "encode", lambda *given: sizes.append(len(given[2])) or encode(*given))
    batched = dk.estimate(model, tokenizer, VALIDATION, validation=TRAINING)
    assert_same((batched.vectors, batched.accuracy), (truth.vectors, truth.accuracy))
    assert (max(sizes), sum(sizes)) == (3, 20)

"""All ten spaces, and the paper's propositions where they hold."""

import pytest
import torch

import disco_kernels as dk
from tests.support import (
    FAMILIES,
    assert_same,
    editing,
    hooked,
    padded,
    random_steering,
    tiny_model,
    tiny_tokenizer,
    tokens,
)

pytestmark = pytest.mark.usefixtures("no_grad")
every_family = pytest.mark.parametrize("family", FAMILIES)
PAIRS = [dk.Pair("Why?", "So.", "Not so"), dk.Pair("How", "Like this", "x")]


@every_family
@pytest.mark.parametrize("spaces", [*([space] for space in dk.SPACES), dk.SPACES], ids="+".join)
def test_the_model_generate_and_scoring_all_equal_hooks(family, spaces):
    model, inputs, ids = tiny_model(family), padded([7, 3]), tokens(2, 6)
    steering, strengths = random_steering(model, spaces=dk.SPACES), {space: [0.7, -0.4] for space in spaces}
    with hooked(model, steering, **strengths):
        logits, generated = model(ids).logits, model.generate(**inputs, max_new_tokens=6)
    assert (logits - model(ids).logits).abs().max() > 0.1
    with dk.steer(model, steering, **strengths):
        assert_same(model(ids).logits, logits)
        assert_same(model.model.forward(ids)[0], model.model(ids)[0])
        assert torch.equal(dk.generate(model, **inputs, max_new_tokens=6), generated)
        scores = torch.stack(dk.answer_log_probabilities(model, ids.tolist(), [4, 4]))
    assert_same(scores, logits[:, 3:5].log_softmax(-1).gather(2, ids[:, 4:, None])[..., 0].cpu())


@every_family
@pytest.mark.parametrize("space", dk.SPACES[3:])
def test_a_one_hot_vector_moves_the_coordinate_that_estimation_reads(family, space):
    model, ids = tiny_model(family), tokens(1, 5).tolist()
    vectors = torch.zeros_like(random_steering(model, spaces=[space]).vectors[space])
    vectors[1, -1, 7] = 1
    ((_, plain),) = dk.last_token_activations(model, ids, [space])
    with dk.steer(model, dk.Steering({space: vectors}), **{space: 2.0}):
        ((_, steered),) = dk.last_token_activations(model, ids, [space])
    assert_same((steered[space] - plain[space])[0].cpu(), 2 * vectors)


def test_gradients_checkpointing_and_compiling_reach_every_space():
    model, ids = tiny_model("gemma2").train(), tokens(2, 5)
    steering, strengths = random_steering(model, spaces=dk.SPACES), dict.fromkeys(dk.SPACES, 0.3)
    with dk.steer(model, steering, **strengths):
        assert_same(torch.compile(model, fullgraph=True, backend="eager")(ids).logits, model(ids).logits)
    leaves = [vectors.requires_grad_() for vectors in steering.vectors.values()]
    with torch.enable_grad():
        with hooked(model, steering, **strengths):
            truth = torch.autograd.grad(model(ids, labels=ids).loss, leaves)
        model.gradient_checkpointing_enable()
        with dk.steer(model, steering, **strengths):
            assert_same(torch.autograd.grad(model(ids, labels=ids).loss, leaves), truth)


def test_a_layer_with_another_forward_refuses_only_the_spaces_inside_it():
    model = tiny_model()
    layer, steering = model.model.layers[1], random_steering(model, spaces=["v", "residual"])
    layer.forward = lambda *args, inner=layer.forward, **kwargs: inner(*args, **kwargs)
    with (
        pytest.raises(ValueError, match="'residual' cannot be reached: layer 1"),
        dk.steer(model, steering, residual=1),
    ):
        pass
    with hooked(model, steering, v=1.0):
        truth = model(tokens(1, 4)).logits
    with dk.steer(model, steering, v=1.0) as live:
        with pytest.raises(ValueError, match="cannot be reached"):
            live.set(residual=1.0)
        assert_same(model(tokens(1, 4)).logits, truth)


def test_a_space_takes_memory_only_once_it_is_named():
    model, ids = tiny_model(), tokens(2, 4)
    steering = random_steering(model, spaces=dk.SPACES)
    with hooked(model, steering, v=1.0, mlp_out=[1.0, -1.0]):
        truth = model(ids).logits
    with dk.steer(model, steering, v=1.0) as live:
        assert set(model.model.disco_state.active.table.buffers) == {"q", "k", "v"}
        live.set(mlp_out=[1.0, -1.0])
        assert_same(model(ids).logits, truth)


def without_rope(model):
    model.model.rotary_emb.inv_freq.zero_()
    return model


def logits_under(model, steering, **strengths):
    with dk.steer(model, steering, **strengths):
        return model(tokens(2, 9)).logits


@every_family
def test_proposition_1_a_value_offset_is_a_head_output_offset(family):
    model = tiny_model(family)
    values = random_steering(model, spaces="v").vectors["v"]
    steering = dk.Steering({"v": values, "head_out": values.repeat_interleave(2, dim=1)})
    assert_same(logits_under(model, steering, v=0.5), logits_under(model, steering, head_out=0.5))


def test_proposition_1_keys_do_not_matter_without_rope_and_softcap():
    for model, invariant in (
        (without_rope(tiny_model()), True),
        (tiny_model(), False),
        (without_rope(tiny_model("gemma2")), False),
    ):
        steering = random_steering(model, spaces="k")
        assert (
            torch.allclose(logits_under(model, steering, k=1.0), logits_under(model, steering, k=0.0), atol=1e-4)
            == invariant
        )


def test_proposition_1_a_query_offset_reweighs_keys_by_equation_6():
    model, keys = without_rope(tiny_model(num_hidden_layers=1)), []
    steering, ids = dk.Steering(random_steering(model, spaces="q").vectors), tokens(1, 7)
    with editing(model.model.layers[0], "k", lambda k: keys.append(k) or k):
        plain = model(ids, output_attentions=True).attentions[0][0, :, -1]
    with dk.steer(model, steering, q=0.8):
        steered = model(ids, output_attentions=True).attentions[0][0, :, -1]
    by_head = keys[0].view(7, 2, 32).repeat_interleave(2, dim=1)
    weights = plain * (0.8 * torch.einsum("hd,thd->ht", steering.vectors["q"][0].to(by_head), by_head) / 32**0.5).exp()
    assert_same(steered, weights / weights.sum(-1, keepdim=True))


@pytest.mark.parametrize("kind", ["no rope", *FAMILIES])
def test_proposition_2_attention_input_steering_is_query_and_value_steering(kind):
    """With RoPE or a softcap the keys must move too."""
    model = without_rope(tiny_model()) if kind == "no rope" else tiny_model(kind)
    steering = dk.estimate(model, tiny_tokenizer(), PAIRS, spaces=["attn_in", "q", "k", "v"])
    strengths = dict.fromkeys("qv" if kind == "no rope" else "qkv", 0.6)
    assert_same(logits_under(model, steering, attn_in=0.6), logits_under(model, steering, **strengths))

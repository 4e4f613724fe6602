import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

import disco_kernels as dk
from disco_kernels.lenses import lens as lens_module
from tests.support import (
    FAMILIES,
    TRITON,
    VOCABULARY,
    assert_same,
    editing,
    hooked,
    padded,
    random_steering,
    tiny_model,
    tokens,
)  # fmt: skip

pytestmark = pytest.mark.usefixtures("no_grad")


def capped(model, logits):
    cap = getattr(model.config, "final_logit_softcapping", None)
    return cap * (logits / cap).tanh() if cap else logits


def streams(model, ids, space="residual"):
    found = []
    with contextlib.ExitStack() as stack:
        for layer in model.model.layers:
            stack.enter_context(editing(layer, space, lambda x: found.append(x) or x))
        first = model(ids, output_hidden_states=True).hidden_states[0]
    return torch.stack([first, *found])


def divergence(p, q):
    return F.kl_div(q.double().log_softmax(-1), p.double().log_softmax(-1), reduction="none", log_target=True).sum(-1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", [dk.LogitLens, dk.TunedLens])
@pytest.mark.parametrize("patched", [False, True])
def test_the_last_layer_is_the_models_logits(family, kind, patched):
    model, ids = tiny_model(family), tokens(2, 7)
    truth = model(ids).logits
    logits = kind(dk.patch(model) if patched else model).logits(ids)
    assert logits.shape == (3, 2, 7, VOCABULARY)
    assert_same(logits[-1], truth)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("at", ["residual", "post_attn"])
def test_every_layer_of_a_steered_model(family, at):
    model, ids, strengths = tiny_model(family), tokens(2, 7), {"v": [1.0, -2.0], "residual": 0.5, "post_attn": 0.3}
    steering = random_steering(model, spaces=list(strengths))
    with hooked(model, steering, **strengths):
        truth, final = capped(model, model.lm_head(model.model.norm(streams(model, ids, at)))), model(ids).logits
    with dk.steer(model, steering, **strengths):
        lens = dk.LogitLens(model, at=at)
        assert_same(lens.logits(ids), truth)
        assert_same(lens.read(ids).kl, divergence(final.expand_as(truth), truth).float().cpu())


@pytest.mark.parametrize("backend", ["torch", TRITON])
@pytest.mark.parametrize("kind", [dk.LogitLens, dk.NormedLens])
@pytest.mark.parametrize("family", FAMILIES)
def test_read_summarises_the_logits(family, kind, backend, monkeypatch):
    monkeypatch.setattr(lens_module, "_TARGET_LOGITS", 4 * VOCABULARY)
    model, inputs = tiny_model(family), padded([2, 5, 3])
    lens, real = kind(model, backend=backend), inputs["attention_mask"].bool().cpu()
    logits, reading = lens.logits(**inputs).cpu()[:, real], lens.read(**inputs, top_k=3)
    top = logits.softmax(-1).topk(3)
    assert torch.equal(reading.top_tokens[:, real], top.indices) and not reading.entropy[:, ~real].any()
    assert_same(reading.top_probabilities[:, real], top.values)
    assert_same(reading.log_sum_exp[:, real], logits.logsumexp(-1))
    assert_same(reading.entropy[:, real], torch.distributions.Categorical(logits=logits).entropy())
    assert_same(
        reading.mean_kl, divergence(model(**inputs).logits.cpu()[real].expand_as(logits), logits).mean(1).float()
    )
    assert_same(reading.kl[:, 0, -2:], lens.read(inputs["input_ids"][0, -2:]).kl[:, 0])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("variant", [{}, {"p": 1}, {"p": 60}, {"p": math.inf}, {"only_above_one": True}, {"power": 3}])
def test_the_normed_lens_and_its_variants(family, variant):
    model, ids = tiny_model(family), tokens(1, 6)
    model.lm_head.weight[5] = 0
    weight = model.lm_head.weight.double()
    norms = weight.norm(variant.get("p", 2), 1, keepdim=True)
    assert norms[norms > 0].min() < 1 < norms.max() or "p" in variant
    unit = torch.where(norms > variant.get("only_above_one", 0), weight / norms, weight)
    truth = capped(model, model.model.norm(streams(model, ids)).double() @ unit.T).softmax(-1) ** variant.get(
        "power", 1
    )
    assert_same(dk.NormedLens(model, **variant).logits(ids).softmax(-1), F.normalize(truth, 1, -1).float())


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_with_the_normed_lens(family):
    model, ids = tiny_model(family), tokens(2, 4)
    model.lm_head.weight *= torch.rand_like(model.lm_head.weight[:, :1]) * 3
    lens, before = dk.NormedLens(model, power=2), model(ids).logits
    made = lens.generate(ids, max_new_tokens=5, do_sample=False, output_logits=True, return_dict_in_generate=True)
    assert_same(torch.stack(made.logits, 1), lens.logits(made.sequences)[-1, :, 3:-1])
    assert torch.equal(model(ids).logits, before)


def test_a_state_and_a_hundred_times_it_read_alike():
    lens, state = dk.LogitLens(tiny_model("gemma2")), torch.randn(2, 3, 48)
    assert_same(lens.unembed(100 * state), lens.unembed(state))


def test_float16_with_a_feature_near_400():
    model, states = tiny_model(), torch.randn(256, 48)
    states[:, 7] += 400
    truth = dk.NormedLens(model.double()).unembed(states.double())
    torch.testing.assert_close(dk.NormedLens(model.half()).unembed(states.half()), truth.float(), rtol=0, atol=0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_compare(family):
    model, ids = tiny_model(family), tokens(2, 6)
    lens, steering = dk.LogitLens(model), random_steering(model)
    with hooked(model, steering, q=[1.0, 0.0], v=[1.0, 0.0]):
        steered = lens.logits(ids)
    plain = lens.logits(ids)
    with dk.steer(model, steering, v=9.0):  # both runs set an outer block aside
        found = lens.compare(ids, steering, q=[1.0, 0.0], v=[1.0, 0.0])
    assert_same(found.divergence, divergence(steered, plain).float().cpu())
    assert found.divergence[-1, 0].min() > 0.01 and found.divergence[:, 1].max() < 1e-5
    for reading, logits in (found.steered, steered), (found.unsteered, plain):
        assert torch.equal(reading.top_tokens[..., 0], logits.argmax(-1).cpu())


def test_an_adapted_head_and_a_compiled_model():
    config = LoraConfig(target_modules=["lm_head", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model, ids = get_peft_model(tiny_model("gemma2"), config).eval(), tokens(1, 5)
    assert_same(dk.LogitLens(torch.compile(model, backend="eager")).logits(ids)[-1], model(ids).logits)


def test_a_lens_follows_the_model_and_leaves_it_alone():
    model = tiny_model(attention_dropout=0.5)
    lens, ids = dk.NormedLens(model), tokens(1, 5)
    model.lm_head.weight.mul_(2).neg_()
    truth = dk.NormedLens(model).logits(ids)
    assert torch.equal(lens.model.train() and lens.logits(ids), truth) and model.training
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: dk.LogitLens(m.model), "no unembedding"),
        (lambda m: dk.LogitLens(m, at="mlp_out"), "reads at"),
        (lambda m: dk.NormedLens(m, p=0), "p must"),
        (lambda m: dk.NormedLens(m, power=math.nan), "power must"),
        (lambda m: dk.LogitLens(m).read("text"), "token ids"),
        (lambda m: dk.LogitLens(m).read([]), "no tokens"),
        (lambda m: dk.LogitLens(m).read([VOCABULARY]), "outside the model's vocabulary"),
        (lambda m: dk.LogitLens(m).read(tokens(1, 513)), "context of 512"),
        (lambda m: dk.LogitLens(m).read([1, 2], top_k=98), "top_k"),
        (lambda m: dk.LogitLens(m).read([1, 2], [1]), "attention_mask"),
        (lambda m: dk.LogitLens(m).logits(tokens(1, 512).expand(2**19, -1)), "use read"),
        (lambda m: m.model.layers[0].mlp.up_proj.weight.fill_(math.inf) is None or dk.LogitLens(m).read([1]), "finite"),
        (lambda m: m.lm_head.register_forward_hook(lambda *a: a[2].abs()) and dk.LogitLens(m).read([1]), "not linear"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises((ValueError, TypeError, MemoryError), match=cause):
        call(tiny_model())

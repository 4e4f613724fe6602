"""Code that another library has put in a model runs, unless it computes what ours does."""

import functools
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

import disco_kernels as dk
from disco_kernels.patch.patching import borrowed
from disco_kernels.runtime import graphs
from disco_kernels.runtime.packed_decoder import PackedDecoder
from tests.support import ALL_FAMILIES, assert_same, hooked, padded, random_steering, tiny_model, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
STRENGTHS = {"q": 1.0, "v": 0.5, "head_out": 0.3, "attn_out": 0.2}
PLACES = {
    llama.LlamaRMSNorm: "model.layers.1.post_attention_layernorm",
    SiLUActivation: "model.layers.0.mlp.act_fn",
    llama.LlamaMLP: "model.layers.1.mlp",
    nn.Linear: "model.layers.0.self_attn.k_proj",
    llama.LlamaAttention: "model.layers.1.self_attn",
    llama.LlamaDecoderLayer: "model.layers.0",
    llama.LlamaModel: "model",
    llama.LlamaForCausalLM: "",
}


def assert_right_everywhere(model):
    """The forward pass, generation and scoring, each against hooks on the model as it is now."""
    steering, inputs, ids = random_steering(model, spaces=STRENGTHS), padded([9, 4]), tokens(2, 9)
    real = inputs["attention_mask"].bool()

    def results(generate):
        return model(**inputs).logits[real], generate(**inputs, max_new_tokens=5)

    with hooked(model, steering, **STRENGTHS):
        truth = results(model.generate)
        scores = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    with dk.steer(model, steering, **STRENGTHS), warnings.catch_warnings(action="ignore"):
        assert_same(results(model.generate), truth)
        assert_same(results(functools.partial(dk.generate, model)), truth)
        assert_same(torch.stack(dk.answer_log_probabilities(model, ids, [1, 1])), scores.cpu())


def halved(stock):
    @functools.wraps(stock)  # so that its names say nothing
    def forward(self, *args, **kwargs):
        result = stock(self, *args, **kwargs)
        if isinstance(result, dict):
            result[next(iter(result))] = 0.5 * result[0]
            return result
        return (0.5 * result[0], *result[1:]) if isinstance(result, tuple) else 0.5 * result

    return forward


@pytest.mark.parametrize("how", ["class", "method", "closure"])
@pytest.mark.parametrize("kind", PLACES, ids=lambda kind: kind.__name__)
def test_a_forward_that_computes_something_else_is_called(monkeypatch, kind, how):
    model = tiny_model()
    module, forward = model.get_submodule(PLACES[kind]), halved(kind.forward)
    if how == "class":
        monkeypatch.setattr(kind, "forward", forward)
    else:
        module.forward = (types.MethodType if how == "method" else functools.partial)(forward, module)
    assert_right_everywhere(model)
    (obstacle,) = dk.explain(model).obstacles
    assert "replaced" in obstacle.cause or "other code" in obstacle.cause
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


@pytest.mark.parametrize("kind", [llama.LlamaMLP, llama.LlamaAttention, llama.LlamaDecoderLayer], ids=str)
def test_a_class_that_is_changed_and_restored_inside_a_block(monkeypatch, kind):
    model, twin, ids = tiny_model(), tiny_model(), tokens(2, 5)
    steering = random_steering(model)
    with dk.steer(model, steering, q=1.0, v=1.0), hooked(twin, steering, q=1.0, v=1.0):
        before = model(ids).logits
        monkeypatch.setattr(kind, "forward", halved(kind.forward))
        assert_same(model(ids).logits, twin(ids).logits)
        monkeypatch.undo()
        assert torch.equal(model(ids).logits, before) and not dk.explain(model).obstacles


SUBTLE = {
    "a clamp": (SiLUActivation, lambda self, x: F.silu(x).clamp(max=50)),
    "another epsilon": (llama.LlamaRMSNorm, lambda self, x: F.rms_norm(x, x.shape[-1:], self.weight, 1e-8)),
    "the last token alone": (
        SiLUActivation,
        lambda self, x: F.silu(x) + (torch.arange(x.shape[1]) == x.shape[1] - 1)[:, None].to(x),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", SUBTLE)
def test_small_differences_are_found(monkeypatch, change, dtype):
    monkeypatch.setattr(SUBTLE[change][0], "forward", SUBTLE[change][1])
    assert dk.explain(tiny_model().to(dtype)).obstacles


def test_a_replacement_with_a_switch_is_compared_at_each_call(monkeypatch):
    model, factor = tiny_model(), [1.0]
    monkeypatch.setattr(SiLUActivation, "forward", lambda self, x: factor[0] * F.silu(x))
    assert not dk.explain(dk.patch(model)).obstacles
    factor[0] = 0.5
    assert dk.explain(model).obstacles
    assert_right_everywhere(dk.unpatch(model))


def with_hub_kernels(model, calls):
    """As the kernels package leaves a model: a method of another class on each instance, and a mark."""
    shift = 1.0 if "gemma" in model.config.model_type else 0.0

    def norm(self, x):
        calls.append(self)
        epsilon = self.eps if shift else self.variance_epsilon
        return F.rms_norm(x.float(), x.shape[-1:], self.weight.float() + shift, epsilon).to(x.dtype)

    def activation(self, x):
        calls.append(self)
        return F.gelu(x, approximate="tanh") if shift else x * x.sigmoid()

    for name, module in model.named_modules():
        if name.endswith(("norm", "act_fn")):
            module.forward = types.MethodType(norm if name.endswith("norm") else activation, module)
            module.__dict__["_kernel_repo"] = "kernels-community/example"
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_hub_kernels_keep_graphs_and_shared_prefixes(monkeypatch, family, dtype):
    calls = []
    model = with_hub_kernels(tiny_model(family).to(dtype), calls)
    assert not dk.explain(model).obstacles
    if dtype == torch.float32:
        assert_right_everywhere(model)
    calls.clear()
    with warnings.catch_warnings(action="error", category=dk.SlowPathWarning):
        dk.generate(model, tokens(1, 4), max_new_tokens=3)
    assert not calls
    monkeypatch.setattr(graphs, "uses_graphs", lambda device: True)
    with borrowed(model):
        assert graphs.graph_obstacle(PackedDecoder(model)) is None


def test_a_library_that_computes_the_same_keeps_the_fast_path(monkeypatch):
    def mlp(self, x):
        gate = self.gate_proj(x)
        return self.down_proj(gate * gate.sigmoid() * self.up_proj(x))

    def rope(q, k, cos, sin, unsqueeze_dim=1):
        return [x * cos[:, None] + llama.rotate_half(x) * sin[:, None] for x in (q, k)]

    stock = llama.LlamaForCausalLM.forward
    monkeypatch.setattr(llama.LlamaMLP, "forward", mlp)
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", rope)
    monkeypatch.setattr(llama.LlamaForCausalLM, "forward", functools.wraps(stock)(lambda *a, **k: stock(*a, **k)))
    model, state = tiny_model(), torch.get_rng_state()
    assert not dk.explain(model).obstacles and torch.equal(torch.get_rng_state(), state)
    assert_right_everywhere(model)


def test_another_rope_is_called(monkeypatch):
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    assert_right_everywhere(tiny_model())


def test_attention_that_bypasses_its_projections_is_refused_not_left_unsteered():
    model = tiny_model()
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with dk.steer(model, random_steering(model), v=1.0), pytest.raises(ValueError, match="'v' cannot be reached"):
        model(tokens(1, 3))

"""What Transformers' users do keeps working on a patched model."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, LlamaForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import disco_kernels as dk
from disco_kernels.ops.backends import BackendUnavailable
from tests.support import (
    BACKENDS,
    DEVICE,
    FAMILIES,
    assert_as_accurate,
    assert_same,
    hooked,
    padded,
    random_steering,
    tiny_model,
    tokens,
)

pytestmark = pytest.mark.usefixtures("no_grad")
every_family = pytest.mark.parametrize("family", FAMILIES)
fusing_backends = pytest.mark.parametrize("backend", BACKENDS[:2] + BACKENDS[4:])


def snapshot(model):
    return [
        (type(module), set(vars(module)), len(module._forward_hooks), len(module._forward_pre_hooks))
        for module in model.modules()
    ], [(name, tensor.data_ptr()) for name, tensor in model.state_dict().items()]


def assert_steers_like_hooks(model, call=lambda model: model(tokens(2, 7)).logits, backend="auto", truth_model=None):
    truth_model = truth_model or model
    steering = random_steering(truth_model)
    with hooked(truth_model, steering, q=1.0, v=0.5):
        truth = call(truth_model)
    with dk.steer(dk.patch(model, backend), steering, q=1.0, v=0.5):
        assert_same(call(model), truth)


@every_family
def test_patching_is_idempotent_and_undone_exactly(family):
    model, ids = tiny_model(family), tokens(2, 7)
    before, logits, config = snapshot(model), model(ids).logits, model.config.to_dict()
    once = snapshot(dk.patch(model))
    assert snapshot(dk.patch(model, "torch")) == once and once[1] == before[1] and model.config.to_dict() == config
    assert snapshot(dk.unpatch(dk.unpatch(model))) == before
    with dk.steer(model, random_steering(model), v=1.0), pytest.raises(RuntimeError, match="inside a steer block"):
        dk.unpatch(model)
    assert snapshot(model) == before and torch.equal(model(ids).logits, logits)


def test_a_twin_that_shares_the_configuration_is_untouched():
    model, inputs = tiny_model(), padded([5, 2])
    twin = LlamaForCausalLM(model.config).eval().to(DEVICE)
    before, logits = snapshot(twin), twin(**inputs).logits
    with dk.steer(model, random_steering(model), v=1.0):
        assert snapshot(twin) == before and torch.equal(twin(**inputs).logits, logits)


def test_what_cannot_be_patched_is_refused_whole():
    with pytest.raises(ValueError, match="Linear has no list of decoder layers"):
        dk.patch(torch.nn.Linear(2, 2))
    model = tiny_model().cpu()
    before = snapshot(model)
    with pytest.raises(BackendUnavailable, match="not on a CUDA GPU"):
        dk.patch(model, "cuda")
    with pytest.raises(ValueError, match="unknown backend"):
        dk.patch(model, "quick")
    assert snapshot(model) == before


def test_attention_of_another_class_takes_the_general_route():
    model = tiny_model()
    attention = model.model.layers[1].self_attn
    attention.__class__ = type("Other", (type(attention),), {})
    assert "layer 1's attention is a Other" in dk.explain(model, quiet=True).obstacles[0].cause
    assert_steers_like_hooks(model)


def test_gemma_is_capped_even_if_it_was_loaded_for_sdpa():
    model = tiny_model("gemma2")
    model.config._attn_implementation = "sdpa"
    assert_steers_like_hooks(model, truth_model=tiny_model("gemma2"))


@every_family
@pytest.mark.parametrize("hooks_first", [False, True])
def test_attentions_and_hidden_states(family, hooks_first):
    inputs = padded([7, 4])

    def call(model):
        out, real = model(**inputs, output_attentions=True, output_hidden_states=True), inputs["attention_mask"].bool()
        assert len(out.attentions) == 2
        return [matrix.transpose(1, 2)[real] for matrix in out.attentions], [state[real] for state in out.hidden_states]

    assert_steers_like_hooks(tiny_model(family), call, truth_model=None if hooks_first else tiny_model(family))


@every_family
@fusing_backends
def test_a_users_own_4d_mask(family, backend):
    seen = (torch.rand(2, 1, 7, 7) < 0.6) | torch.eye(7, dtype=torch.bool)
    mask = torch.zeros(seen.shape).masked_fill(~seen, torch.finfo(torch.float32).min).to(DEVICE)
    model = tiny_model(family)
    assert_steers_like_hooks(model, lambda model: model(tokens(2, 7), attention_mask=mask).logits, backend)
    assert_same(model(tokens(2, 7), attention_mask=seen.to(DEVICE)).logits, model(tokens(2, 7), mask).logits)


@every_family
@fusing_backends
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences(family, backend, use_cache):
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5], [0, 0, 1, 2, 3, 4, 5, 0, 1]], device=DEVICE)
    assert_steers_like_hooks(
        tiny_model(family),
        lambda model: model(tokens(2, 9), position_ids=positions, use_cache=use_cache).logits,
        backend,
    )


@every_family
@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.model(*padded([6, 6]).values(), return_dict=False)[0],
        lambda model: model(inputs_embeds=model.model.embed_tokens(tokens(2, 6))).logits,
        lambda model: model.model.forward(**padded([6, 3])).last_hidden_state[:, -3:],
        lambda model: model(**padded([7, 5]), is_causal=False).logits[:, 2:],
        lambda model: model.generate(tokens(1, 4).repeat(1, 3), prompt_lookup_num_tokens=3, max_new_tokens=8),
    ],
    ids=["positional", "embeddings", "past the hooks", "bidirectional", "speculative"],
)
def test_other_ways_to_call(family, call):
    assert_steers_like_hooks(tiny_model(family), call)


def test_a_registered_attention_function_is_still_used():
    calls = []
    AttentionInterface.register("counting", lambda *a, **k: calls.append(1) or sdpa_attention_forward(*a, **k))
    AttentionMaskInterface.register("counting", sdpa_mask)
    assert_steers_like_hooks(tiny_model(attention="counting"), truth_model=tiny_model())
    assert len(calls) == 2


@fusing_backends
def test_lora_projections_are_called_and_steered(backend):
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(tiny_model(), config).eval()
    assert_steers_like_hooks(model, lambda model: model(tokens(2, 7)).logits, backend)
    dk.unpatch(model).generate(tokens(1, 1), max_new_tokens=1)  # PEFT sets attributes of its own here
    before = snapshot(model)
    assert_steers_like_hooks(model, lambda m: m.generate(tokens(2, 3), num_beams=2, max_new_tokens=3), backend)
    assert snapshot(dk.unpatch(model)) == before


@fusing_backends
def test_hooks_and_subclasses_on_a_projection_are_honoured(backend):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = tiny_model()
    model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda _, __, y: -y)
    model.model.layers[1].self_attn.v_proj.__class__ = Doubled
    assert_steers_like_hooks(model, backend=backend)


@fusing_backends
def test_weights_changed_after_patching_are_the_ones_used(backend):
    model, other = dk.patch(tiny_model().half(), backend), tiny_model(initializer_range=0.1)
    model(tokens(1, 3))
    model.float().load_state_dict(other.state_dict())
    model.model.rotary_emb = other.model.rotary_emb  # half() rounded its frequencies
    assert_steers_like_hooks(model, backend=backend, truth_model=other)


@fusing_backends
def test_autocast(backend):
    model, ids = tiny_model(), tokens(2, 7)
    steering = random_steering(model)
    with hooked(model, steering, v=1.0):
        truth = model(ids).logits
        with torch.autocast(DEVICE.type, torch.bfloat16):
            plain = model(ids).logits
    with dk.steer(dk.patch(model, backend), steering, v=1.0), torch.autocast(DEVICE.type, torch.bfloat16):
        assert (model(ids).logits - truth).abs().max() <= 2 * (plain - truth).abs().max()


@every_family
def test_save_pretrained_writes_the_plain_model(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "plain")
    with dk.steer(model, random_steering(model), v=1.0):
        model.save_pretrained(tmp_path / "patched")
    plain, patched = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("plain", "patched"))
    assert plain == patched


@every_family
@fusing_backends
def test_device_map_with_offloading(family, backend, tmp_path):
    truth_model = tiny_model(family)
    truth_model.save_pretrained(tmp_path / "model")
    home = DEVICE.index if DEVICE.type == "cuda" else "cpu"
    places = dict.fromkeys(["model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"], home)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model",
        device_map=places | {"model.layers.0": "disk"},
        offload_folder=tmp_path,
        attn_implementation="eager",
    )
    assert_steers_like_hooks(model, lambda m: m(**padded([7, 4])).logits[:, 3:], backend, truth_model)
    assert_same(dk.unpatch(model)(tokens(1, 5)).logits, truth_model(tokens(1, 5)).logits)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_but_on_its_own(duplicate):
    model, ids = dk.patch(tiny_model()), tokens(2, 5)
    plain, unsteered = snapshot(tiny_model())[0], model(ids).logits
    with dk.steer(model, random_steering(model), v=1.0):
        twin = duplicate(model)
        assert torch.equal(twin(ids).logits, unsteered)
        assert not torch.equal(twin.generate(ids, max_new_tokens=4), model.generate(ids, max_new_tokens=4))
    assert snapshot(dk.unpatch(twin))[0][1:] == plain[1:] and hasattr(model.model, "disco_state")


@every_family
@pytest.mark.parametrize("change", ["repeat", "prune"])
@pytest.mark.parametrize("patched_before", [False, True])
def test_offsets_follow_a_layers_place_in_the_stack(family, change, patched_before):
    model = tiny_model(family, sliding_window=64) if family == "gemma2" else tiny_model()
    layers, config = (dk.patch(model) if patched_before else model).model.layers, model.config
    layers.insert(0, copy.deepcopy(layers[1])) if change == "repeat" else layers.pop(0)
    config.num_hidden_layers = len(layers)
    if family == "gemma2":
        config.layer_types = ["full_attention"] * len(layers)
    if patched_before:
        with pytest.raises(RuntimeError, match="layers have changed"):
            model(tokens(1, 3))
    assert_steers_like_hooks(dk.unpatch(model), lambda model: model(tokens(2, 7), use_cache=False).logits)


@every_family
def test_a_hook_can_edit_the_mask(family):
    def knock_out(module, args, kwargs):
        kwargs["attention_mask"] = kwargs["attention_mask"].clone()
        kwargs["attention_mask"][:, :, 3:, 2] = torch.finfo(torch.float32).min
        return args, kwargs

    model = tiny_model(family)
    model.model.layers[1].self_attn.register_forward_pre_hook(knock_out, with_kwargs=True)
    assert_steers_like_hooks(model)


def test_a_patched_model_is_freed_without_the_garbage_collector():
    model = dk.patch(tiny_model())
    with dk.steer(model, random_steering(model), v=1.0):
        model(tokens(1, 3))
    weight = weakref.ref(model.model.layers[0].self_attn.q_proj.weight)
    gc.collect()
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@every_family
@pytest.mark.parametrize("case", ["left", "right", "packed", "static"])
def test_no_tokens_by_tokens_mask_is_built(family, case):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result):
                assert sum(size >= 499 for size in result.shape) < 2, function
            reads.append(function is torch.ops.aten._local_scalar_dense.default)
            return result

    inputs, counts = padded([499, 300], "right" if case == "right" else "left"), []
    if case == "packed":
        inputs = {
            "input_ids": tokens(1, 499),
            "position_ids": torch.arange(499, device=DEVICE)[None] % 200,
            "use_cache": False,
        }
    for layers in (2, 4):
        model, reads = dk.patch(tiny_model(family, num_hidden_layers=layers)), []
        with Shapes():
            if case == "static":
                model.generate(**inputs, max_new_tokens=1, cache_implementation="static")
            else:
                model(**inputs)
        counts.append(sum(reads))
    assert counts[0] == counts[1]  # so no layer waits for the device


@every_family
@pytest.mark.gpu
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_flash_attn_backend(family, side):
    pytest.importorskip("flash_attn")
    model, inputs = tiny_model(family).half(), padded([9, 4], side)
    steering, real = random_steering(model), inputs["attention_mask"].bool()
    with hooked(model, steering, q=1.0, v=0.5):
        plain, truth = model(**inputs).logits[real], model.float()(**inputs).logits[real]
    with dk.steer(dk.patch(model.half(), "flash-attn"), steering, q=1.0, v=0.5):
        assert_as_accurate(model(**inputs).logits[real], plain, truth.double(), 3)


@every_family
def test_attention_maps_carry_gradients(family):
    @torch.enable_grad()
    def gradient(model):
        out = model(tokens(2, 6), output_attentions=True)
        return torch.autograd.grad(out.logits[:, -1, 3].sum(), out.attentions)

    assert_same(gradient(dk.patch(tiny_model(family))), gradient(tiny_model(family)))

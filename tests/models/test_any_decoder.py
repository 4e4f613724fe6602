"""Every causal language model type that Transformers can build small either equals hooks or is refused."""

import warnings

import torch
from transformers import DynamicCache
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import disco_kernels as dk
from disco_kernels.models.anatomy import geometry_of
from disco_kernels.models.decoder import find_decoder
from tests.any_model import adding_to_layers, layers_in, small_model
from tests.support import assert_same, tokens

IDS = tokens(2, 6).cpu()
GENERATION = {"attention_mask": torch.ones_like(IDS), "max_new_tokens": 3}
SCORES = {"return_dict_in_generate": True, "output_logits": True}
REFUSALS = "cannot be steered|no list of decoder layers|language models; pass|cannot follow|token ids alone"
MUST_WORK = {"gpt2", "gpt_neox", "gpt_oss", "llama4_text", "gemma4_text", "qwen3_5_text", "glm", "mamba"}


def check(model):
    geometry = geometry_of(find_decoder(model))
    layers, generator = layers_in(model, geometry.layers), torch.Generator().manual_seed(0)
    vectors = torch.randn(geometry.shape("residual"), generator=generator)
    steering, offsets = dk.Steering({"residual": vectors}), vectors[:, None] * torch.tensor([0.5, -1])[:, None, None]
    unsteered = model(IDS).logits
    with adding_to_layers(layers, offsets):
        logits = model(IDS).logits
    with adding_to_layers(layers, offsets):
        generated = model.generate(IDS, **GENERATION)
    with adding_to_layers(layers, offsets, start=7):
        late = model.generate(IDS, **GENERATION, **SCORES).logits
    assert not torch.allclose(logits, unsteered, atol=1e-3)

    with dk.steer(model, steering, residual=[0.5, -1]):
        assert_same(model(IDS).logits, logits)
        assert torch.equal(dk.generate(model, IDS, **GENERATION), generated)
        assert_same(dk.LogitLens(model).logits(IDS)[-1], logits)
    try:
        with dk.steer(model, steering, residual=[0.5, -1], start=7):
            assert_same(model.generate(IDS, **GENERATION, **SCORES).logits, late)
    except ValueError as error:
        assert "does not count its tokens" in str(error)
    assert_same(model(IDS).logits, unsteered)
    check_heads(model, geometry, generator)


def first_keys_and_values(model):
    cache = next((each for each in model(IDS, use_cache=True).values() if isinstance(each, DynamicCache)), None)
    layer = cache and cache.layers[0]
    return (layer.keys, layer.values) if getattr(layer, "values", None) is not None else None


def check_heads(model, geometry, generator):
    """The first layer's cache shows where an offset went: q's nowhere, k's to its head's keys, v's to the values."""
    if (before := first_keys_and_values(model)) is None:
        return
    for space in "qkv":
        vectors = torch.zeros(geometry.shape(space))
        vectors[0, :1] = torch.randn(geometry.head_dim, generator=generator)
        try:
            with dk.steer(model, dk.Steering({space: vectors}), **{space: 1}):
                after = first_keys_and_values(model)
        except ValueError as error:
            assert "cannot be reached" in str(error) or not vectors.numel()
            continue
        keys, values = ((a - b).abs().amax((0, 2, 3)) > 1e-4 for a, b in zip(after, before, strict=True))
        own = torch.arange(len(values)) < max(1, len(values) // (geometry.kv_heads or 1))  # some caches repeat heads
        assert keys[0] if space == "k" else not keys.any()  # a norm over all heads spreads a key's offset
        assert torch.equal(values, own & (space == "v"))


@torch.no_grad()
def test_every_model_type():
    worked, refused, wrong, unbuilt = [], {}, {}, {}
    warnings.simplefilter("ignore")
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            model = small_model(model_type)
            assert model(IDS).logits.isfinite().all() and model.generate(IDS, **GENERATION).shape == (2, 9)
        except Exception as error:
            unbuilt[model_type] = error
            continue
        try:
            check(model)
            worked.append(model_type)
        except Exception as error:
            named = isinstance(error, ValueError) and any(words in str(error) for words in REFUSALS.split("|"))
            (refused if named else wrong)[model_type] = error
    print(f"{len(worked)} work, {len(refused)} are refused, {len(wrong)} are wrong, {len(unbuilt)} were not built")
    for outcome, errors in {"refused": refused, "wrong": wrong, "not built": unbuilt}.items():
        print(*(f"{outcome}: {name}: {error!r:.220}" for name, error in errors.items()), sep="\n")
    assert not wrong
    assert set(worked) >= MUST_WORK and len(worked) >= max(100, 0.9 * (len(worked) + len(refused)))

"""Small models, and the truth that tests compare with: unpatched eager attention with plain hooks."""

import contextlib
import importlib.util
import string

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import disco_kernels as dk

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
FAMILIES = ["llama", "gemma2"]
ALL_FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"]
VOCABULARY = 97
WINDOW = 4

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
TRITON = pytest.param("triton", marks=needs_triton)
BACKENDS = [
    "torch",
    TRITON,
    pytest.param("cublas", marks=needs_triton),
    pytest.param("cuda", marks=pytest.mark.gpu),
    "auto",
]


def tiny_model(family="llama", attention="eager", **changes):
    """Weights are large enough that attention is sharp and Gemma's caps bite."""
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "initializer_range": 0.15,
        "max_position_embeddings": 512,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
    }
    if family not in ("llama", "gemma2"):
        sizes["sliding_window"] = WINDOW
    if family.startswith("qwen"):
        sizes |= {"use_sliding_window": True, "max_window_layers": 1}
    if family == "gemma3_text":
        sizes["layer_types"] = ["sliding_attention", "full_attention"]
    if family.startswith("gemma"):
        sizes |= {
            "sliding_window": WINDOW,
            "query_pre_attn_scalar": 20,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 8.0,
            "tie_word_embeddings": False,
        }
    config = AutoConfig.for_model(family, **sizes | changes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        for name, parameter in model.named_parameters():
            if name.endswith("bias") or "norm" in name:
                parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval().to(DEVICE)


def random_steering(model, seed=0, spaces="qv"):
    config, generator = model.config, torch.Generator().manual_seed(seed)
    heads, kv_heads = [(count, config.head_dim) for count in (config.num_attention_heads, config.num_key_value_heads)]
    widths = {"q": heads, "head_out": heads, "k": kv_heads, "v": kv_heads}
    shapes = {space: (config.num_hidden_layers, *widths.get(space, (1, config.hidden_size))) for space in spaces}
    vectors = {space: torch.randn(shape, generator=generator) for space, shape in shapes.items()}
    masks = {space: torch.rand(shape[:2], generator=generator) < 0.7 for space, shape in shapes.items()}
    for mask in masks.values():
        mask[0, 0] = True
    return dk.Steering(vectors, masks=masks)


@contextlib.contextmanager
def editing(layer, space, change):
    """Passes a space of one layer through ``change``, with plain hooks."""
    attention, gemma = layer.self_attn, hasattr(layer, "pre_feedforward_layernorm")

    def after(module):
        return module.register_forward_hook(lambda _, __, y: change(y))

    def before(module):
        return module.register_forward_pre_hook(lambda _, x: change(x[0]))

    with contextlib.ExitStack() as hooks:
        if space == "post_attn":  # the stream has no module of its own, so what is added to it makes up the difference
            streams = []
            hooks.enter_context(layer.input_layernorm.register_forward_pre_hook(lambda _, x: streams.append(x[0])))
            last = layer.post_attention_layernorm if gemma else attention.o_proj
            hooks.enter_context(last.register_forward_hook(lambda _, __, y: change(streams[-1] + y) - streams[-1]))
        elif space in ("head_out", "mlp_in"):
            hooks.enter_context(before(attention.o_proj if space == "head_out" else layer.mlp))
        else:
            modules = {
                "attn_in": layer.input_layernorm,
                "attn_out": attention.o_proj,
                "mlp_out": layer.mlp,
                "residual": layer,
            }
            hooks.enter_context(after(modules[space] if space in modules else getattr(attention, f"{space}_proj")))
        yield


@contextlib.contextmanager
def hooked(model, steering, where=1.0, **strengths):
    """Adds the offsets with hooks. ``where`` broadcasts over ``[batch, tokens, 1]``."""

    def adding(space, index):
        def change(x):
            vector = (steering.vectors[space][index] * steering.masks[space][index, :, None]).flatten()
            strength = torch.as_tensor(strengths[space]).reshape(-1, 1, 1)
            strength = strength.repeat_interleave(len(x) // len(strength), dim=0)
            return x + (strength * vector).to(x) * where

        return change

    with contextlib.ExitStack() as stack:
        for index, layer in enumerate(model.get_decoder().layers):
            for space in strengths:
                stack.enter_context(editing(layer, space, adding(space, index)))
        yield


def tokens(*shape, seed=0):
    return torch.randint(2, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def padded(lengths, side="left", seed=0):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().to(DEVICE)
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": tokens(*mask.shape, seed=seed) * mask, "attention_mask": mask}


def assert_same(actual, expected):
    """Equal up to float32 rounding through a few layers."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_as_accurate(actual, plain, truth, factor=2):
    """The error is at most ``factor`` times plain PyTorch's in the same dtype, or is float32 rounding."""
    assert actual.shape == truth.shape
    if truth.numel():
        error, plain_error = ((t.double() - truth).abs().max().item() for t in (actual, plain))
        assert error <= max(factor * plain_error, 2e-6 * truth.abs().max().item())


LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def tiny_tokenizer(template=LLAMA_TEMPLATE, adds_bos=True):
    """One token a character, with the EOS as the padding token."""
    special = ["<eos>", "<bos>", "<turn>", "<end>", "<unk>"]
    symbols = special + list("\n " + string.ascii_letters + string.digits + ".,?!'():")
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, [], unk_token="<unk>"))
    core.add_special_tokens(special)
    core.decoder = decoders.Fuse()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    names = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<eos>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names)


def with_lora(model, *names):
    """A PEFT model with a random adapter of each name. The first is active."""
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=4, init_lora_weights=False, target_modules=["q_proj", "up_proj"])
    adapted = peft.get_peft_model(model, config, names[0])
    for name in names[1:]:
        adapted.add_adapter(name, config)
    return adapted.eval()

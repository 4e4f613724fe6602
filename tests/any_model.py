"""A small random model of any causal type in Transformers, and hooks on it that owe nothing to the library."""

import contextlib
import re

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from tests.support import VOCABULARY

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model emb_dim embed_dim word_embed_proj_dim embedding_size embedding_dim lru_width "
    "attention_hidden_size mamba_d_ssm max_position_embeddings n_positions",
    32: "intermediate_size ffn_dim n_inner d_inner decoder_ffn_dim dff dim_ff d_ff ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size dense_intermediate_size intermediate_size_mlp",
    16: "head_dim dim_head d_head v_head_dim kv_lora_rank q_lora_rank kv_channels index_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size "
    "chunk_size hidden_size_per_layer_input mamba_n_heads",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads sliding_window "
    "num_experts num_local_experts n_routed_experts moe_num_experts num_decoder_attention_heads linear_num_value_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers num_blocks",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads index_n_heads",
    1: "n_group num_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_TOWER = re.compile("vis|audio|whisper")
_MIXED = ["linear_attention", "full_attention"] * 2
_SPECIAL = {
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
    "bamba": {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "granitemoehybrid": {"layer_types": _MIXED},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "gemma3n_text": {"intermediate_size": 32, "num_kv_shared_layers": 0, "laurel_rank": 8},
    "kimi_linear": {"layer_types": _MIXED, "num_experts_per_tok": 2},
    "zaya": {"num_experts_per_tok": 1},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
}


def _settings(cls):
    default = cls()
    known = vars(default)
    settings = {name: size for name, size in SIZES.items() if name in known and not isinstance(known[name], list)}
    settings |= {name: 0 for name, value in known.items() if name.endswith("token_id") and isinstance(value, int)}
    settings |= {"is_decoder": True} if "is_decoder" in known else {}
    if "kv_lora_rank" in known:  # latent attention has no grouped heads, and its head size is that of RoPE
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    for name in cls.sub_configs:
        if (inner := known.get(name)) is not None:
            settings[name] = {"model_type": inner.model_type} | _settings(type(inner))
    return settings | {"initializer_range": 0.15} | _SPECIAL.get(cls.model_type, {})


def small_model(model_type, **changes):
    """Raises whatever Transformers does if these sizes do not suit the type."""
    cls = CONFIG_MAPPING[model_type]
    config = cls(**_settings(cls) | changes)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > 2e7:
            raise ValueError("it is still large")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
        for name, parameter in model.named_parameters():
            if name.endswith("bias") or "norm" in name:
                parameter.data += 0.2 * torch.randn_like(parameter)
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0, do_sample=False)
    return model.eval()


def layers_in(model, count):
    lists = [m for name, m in model.named_modules() if isinstance(m, torch.nn.ModuleList) and not _TOWER.search(name)]
    return next(each for each in lists if len(each) == count)


@contextlib.contextmanager
def adding_to_layers(layers, offsets, start=0):
    """Adds ``offsets [layers, batch, 1, hidden]`` to the layers' outputs, from a token on. It counts tokens itself,
    so use it for one forward pass or one generation."""

    seen = 0

    def hook_for(offset):
        def hook(module, inputs, output):
            nonlocal seen
            x = output if isinstance(output, torch.Tensor) else output[0]
            if module is layers[0]:  # a model with no cache reads everything again; later layers may skip tokens
                seen = seen + 1 if x.shape[1] == 1 else x.shape[1]
            y = x + offset * (torch.arange(seen - x.shape[1], seen) >= start)[:, None]
            return y if output is x else getattr(output, "_make", type(output))((y, *output[1:]))

        return hook

    with contextlib.ExitStack() as hooks:
        for layer, offset in zip(layers, offsets, strict=True):
            hooks.enter_context(layer.register_forward_hook(hook_for(offset)))
        yield

"""Whether a model is the one that a steering, a lens, a journal or another rank's work came from.

An identity is JSON, as docs/format.md describes. Making one reads each weight where it lies, as a forward pass does.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import uncompiled
from ..models.decoder import Model, find_decoder, home_of
from ..models.eval_mode import in_eval_mode
from ..models.sharding import is_sharded, local
from ..patch.steer import unsteered

Identity = dict[str, Any]

# What changes a model's results without showing in its weights.
_SETTINGS = (
    "model_type", "rope_parameters", "sliding_window", "layer_types", "rms_norm_eps", "hidden_act", "hidden_activation",
    "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping",
    "no_rope_layers", "attention_multiplier",
    "residual_multiplier", "embedding_multiplier", "logits_scaling", "logit_scale", "layer_norm_epsilon",
    "layer_norm_eps", "activation_function", "num_experts_per_tok", "alibi",
)  # fmt: skip
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digest(value: Any) -> str:
    """A short hash of anything that can be written as JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=dict).encode()).hexdigest()[:16]


def tensors_digest(tensors: Iterable[Tensor]) -> str:
    return hashlib.sha256(b"".join(t.detach().float().cpu().numpy().tobytes() for t in tensors)).hexdigest()[:16]


def model_digest(model: Model) -> str:
    """A hash of any Transformers model: the weights that every rank holds, its adapters and its settings."""
    checksums = [_checksum(weight) for weight in model.parameters() if not is_sharded(weight)]
    return digest([checksums, str(model.dtype), _settings(model, model.config.get_text_config(), model.modules())])


def identify(model: Model, run: bool = False, read: Callable[[str, Tensor], Tensor] | None = None) -> Identity:
    """The model's identity. With ``run`` it includes some logits, which show hooks, replaced code and offloading.

    ``read`` supplies each weight of a model that is not loaded, from its name in the decoder and its empty tensor.
    """
    decoder, head = find_decoder(model), model.get_output_embeddings() or nn.Identity()
    identity: Identity = {"samples": {}, "checksums": {}}
    for name, own in (*decoder.named_parameters(), *head.named_parameters("lm_head")):
        weight = read(name, own) if read else own
        readable = type(weight) in (Tensor, nn.Parameter) and not weight.is_meta
        identity["samples"][name] = sample_of(weight) if readable else []
        identity["checksums"][name] = _checksum(weight)
    identity["settings"] = _settings(model, decoder.config, [*decoder.modules(), head])
    return identity | ({"outputs": outputs(model)} if run else {})


def sample_of(weight: Tensor) -> list[float]:
    return weight.detach().flatten()[:: weight.numel() // 16 + 1].tolist()


def difference(recorded: Mapping[str, Any], present: Mapping[str, Any]) -> str | None:
    """The first thing that tells two identities apart, in words. Rounding to a 16-bit type does not.

    A part that only one of them has, as in an older file, is passed over.
    """
    for name, value in recorded.get("settings", {}).items():
        if present.get("settings", {}).get(name, value) != value:
            return f"its {name} differs"
    for name in recorded["samples"] | present["samples"]:
        if not _same_weight(name, recorded, present):
            return f"its {name} differs"
    if "outputs" in recorded and "outputs" in present and not outputs_agree(recorded["outputs"], present["outputs"]):
        return "it gives different results from the same weights, as with other hooks"
    return None


@torch.no_grad()
def outputs(model: Model) -> dict[str, Any]:
    """Some of the unsteered model's logits for a few tokens, and how far another kind of GPU may move them."""
    device, dtype = home_of(find_decoder(model))
    with unsteered(model), in_eval_mode(model):
        last = uncompiled(model)(input_ids=torch.arange(2, 10, device=device)[None], use_cache=False)[0][0, -1]
    return {"values": last[:: len(last) // 256 + 1].tolist(), "tolerance": max(1e-4, 4 * torch.finfo(dtype).eps)}


def outputs_agree(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    a, b = torch.tensor(first["values"]), torch.tensor(second["values"])
    return a.shape == b.shape and not (a - b).norm() > max(first["tolerance"], second["tolerance"]) * a.norm()


def _same_weight(name: str, *identities: Mapping[str, Any]) -> bool:
    if any(name not in each["samples"] for each in identities):
        return False
    ours, theirs = (each.get("checksums", {}).get(name) for each in identities)
    if ours and theirs and ours[0] == theirs[0] and ours[1] != theirs[1]:
        return False
    a, b = (torch.tensor(each["samples"][name], dtype=torch.float32) for each in identities)
    return not (len(a) and len(b)) or (a.shape == b.shape and torch.allclose(a, b, rtol=2**-7, atol=1e-7))


def _checksum(weight: Tensor) -> list[str] | None:
    """A weight's form, and a hash of the sums of its rows' and its columns' bits. None if its values are elsewhere.

    Sums of integers are the same on every device, and only they leave it.
    """
    values = local(weight.data)
    if type(values) is not Tensor or values.is_meta:
        return None
    if values.dtype in (torch.float32, torch.float64):  # so that a checkpoint matches itself in either type
        values = values.bfloat16()
    bits = torch.atleast_2d(values).flatten(1).view(_INTEGERS[values.element_size()])
    sums = torch.cat([bits.sum(dim, dtype=bits.dtype) for dim in (0, 1)])
    return [f"{values.dtype} {list(values.shape)}", hashlib.sha256(sums.cpu().numpy().tobytes()).hexdigest()[:16]]


def _settings(model: Model, config: Any, modules: Iterable[Any]) -> dict[str, Any]:
    """The settings that change results, with a hash of which PEFT adapters apply and how strongly."""
    adapters = [
        [each.active_adapters, each.disable_adapters, str(vars(each).get("scaling"))]
        for each in modules
        if hasattr(type(each), "adapter_layer_names")
    ] + list(getattr(model, "prompt_encoder", ()))
    settings = {"adapter": digest(adapters) if adapters else None} | {n: getattr(config, n, None) for n in _SETTINGS}
    return dict(json.loads(json.dumps(settings)))  # as a file gives them back

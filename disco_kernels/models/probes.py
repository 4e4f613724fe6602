"""Short numerical comparisons: whether code that another library put in place computes the stock function."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from ..compat import is_hub_kernel, with_child
from ..kernels.reference.qkv import rotate, rotation
from ..ops.layer import ACTIVATIONS
from .decoder import Model
from .families import Family, activation_of
from .stock import forward_of, is_original, is_written_as
from .unembedding import described_tail, finish_logits

_SCALES = (1e-3, 1.0, 30.0, 1e3)  # small enough to feel an epsilon, large enough to meet a clamp
_HUB_VERDICTS: dict[tuple[type, Any], bool] = {}


def is_proven_hub_kernel(module: nn.Module) -> bool:
    """Whether the module runs a hub kernel that has matched the stock code. Those keep no state, so once is enough."""
    return is_hub_kernel(module) and _HUB_VERDICTS.get((type(module), forward_of(module)), False)


def computes_stock(module: nn.Module, family: Family, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a module's replaced ``forward`` gives the same results as the stock one."""
    key, from_hub = (type(module), forward_of(module)), is_hub_kernel(module)
    if from_hub and key in _HUB_VERDICTS:
        return _HUB_VERDICTS[key]
    if key[1] is None or (found := _definition(module, family)) is None:
        return False
    x = _inputs(found[0], device, dtype)
    verdict = _agree(lambda: module.forward(x.clone()), lambda: found[1](x), dtype)
    if from_hub:
        _HUB_VERDICTS[key] = verdict
    return verdict


def _definition(module: Any, family: Family) -> tuple[int, Callable[[Tensor], Tensor]] | None:
    """The width of the module's input, and what its class is meant to compute."""
    kind = type(module)
    if kind is family.norm:
        weight, epsilon, shift = family.norm_of(module)
        return len(weight), lambda x: torch.rms_norm(x.float(), weight.shape, weight.float() + shift, epsilon)
    if kind is family.mlp and not family.fused_projections:
        return module.config.hidden_size, lambda x: module.down_proj(
            module.act_fn(module.gate_proj(x)) * module.up_proj(x)
        )
    if kind is nn.Linear:
        return module.in_features, lambda x: F.linear(x, module.weight, module.bias)
    if activation := activation_of(module):
        return 64, lambda x: ACTIVATIONS[activation](x.float())
    if kind.__module__ == "transformers.activations" and is_original(kind, kind.forward):
        return 64, functools.partial(kind.forward, module)
    return None


def rotates_as_stock(family: Family, head_dim: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the family's ``apply_rotary_pos_emb``, which a library may have replaced, gives stock results."""
    function = family.source.apply_rotary_pos_emb
    # Transformers wraps it in a class of the same module, through which a hub kernel can take its place.
    own = type(function).__module__ == family.source.__name__ or is_written_as(function, "apply_rotary_pos_emb")
    if own and is_written_as(family.source.rotate_half, "rotate_half"):
        return True
    x = _inputs(2 * head_dim, device, dtype).unflatten(2, (2, head_dim))
    angles = _inputs(head_dim // 2, device, torch.float32)[:1]
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def theirs() -> Tensor:
        q, k = x.clone().transpose(1, 2), x.clone().transpose(1, 2)
        return torch.stack(function(q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))).transpose(2, 3)

    return _agree(theirs, lambda: torch.stack([rotate(x.float(), *rotation(cos, sin, torch.float32))] * 2), dtype)


def unembeds_as_stock(model: Model, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a causal LM's replaced ``forward``, such as one that fuses the loss, still gives the stock logits."""
    if (forward := forward_of(model)) is None:
        return False
    hidden = _inputs(model.config.hidden_size, device, dtype)
    ids = torch.arange(len(_SCALES), device=device).repeat(len(_SCALES), 1)

    def decoder(input_ids: Tensor, **arguments: Any) -> Any:
        if input_ids is not ids or any(isinstance(value, Tensor) for value in arguments.values()):
            raise ValueError("it changes the decoder's inputs")
        return BaseModelOutputWithPast(last_hidden_state=hidden.clone())

    def stock() -> Tensor:
        return finish_logits(model.lm_head(hidden), described_tail(model.model))

    shell = with_child(model, "model", decoder)  # the same head on a decoder that gives known states
    return _agree(lambda: forward(shell, input_ids=ids, return_dict=True).logits, stock, dtype)


def _inputs(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """``[batch, tokens, width]``, with every scale in each row and at each position."""
    count, generator = len(_SCALES), torch.Generator().manual_seed(0)  # the user's generator is left alone
    scales = torch.tensor([_SCALES[row:] + _SCALES[:row] for row in range(count)], device="cpu")
    return (torch.randn(count, count, width, generator=generator, device="cpu") * scales[..., None]).to(device, dtype)


@torch.no_grad()
def _agree(theirs: Callable[[], Tensor], stock: Callable[[], Tensor], dtype: torch.dtype) -> bool:
    """Whether each token's results differ by rounding alone. A token that overflows in the stock code is left out."""
    try:
        found, expected = theirs().float(), stock().float()
    except Exception:  # whatever cannot take this input is called as it is, with the inputs that it expects
        return False
    if found.shape != expected.shape:
        return False
    size, info = expected.norm(dim=-1), torch.finfo(dtype)
    close = (found - expected).norm(dim=-1) <= max(info.eps, 1e-5) * size + info.tiny
    return bool((close | ~size.isfinite()).all() & size.isfinite().any())

"""The fused route: swaps the classes of one model's attention modules and layers for ours, and back."""

import types
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import GenerationMixin

from ..compat import WRAPPED_FORWARD, is_hub_kernel
from ..models.decoder import Decoder, attentions_of, home_of, outer_modules
from ..models.families import Family, family_of, setting
from ..models.probes import computes_stock, rotates_as_stock
from ..models.sharding import head_mesh
from ..models.stock import innermost_forward, is_original
from . import decoder_hooks
from .attention import STEERED_CLASSES
from .foreign_attention import set_hooked
from .layer import OUTER_SPACES, STEERED_LAYERS
from .state import PatchState


def obstacle(decoder: Decoder) -> str | None:
    """Why our classes cannot take the place of this decoder's."""
    family = family_of(decoder)
    for index, layer in enumerate(decoder.layers):
        kind = type(getattr(layer, "self_attn", None))
        if kind not in (family.attention, STEERED_CLASSES[family.attention]):
            return f"layer {index}'s attention is a {kind.__name__}, not Transformers' {family.attention.__name__}"
    if setting(decoder.config, family.dropout, 0):
        return f"the model has a {family.dropout}"
    return None


def install(model: nn.Module, decoder: Decoder, state: PatchState) -> None:
    family, attentions = family_of(decoder), attentions_of(decoder)
    if reason := obstacle(decoder):
        raise ValueError(f"since the model was patched, {reason}; unpatch it first")
    if len(set(attentions)) < len(attentions):
        raise ValueError("one attention module serves several layers, so their offsets cannot differ; copy it")
    if not state.hooks:
        state.mesh = head_mesh(decoder)
        state.hooks = [
            decoder.register_forward_pre_hook(decoder_hooks.before_decoder, with_kwargs=True),
            decoder.register_forward_hook(decoder_hooks.after_decoder, with_kwargs=True),
        ]
    for position, attention in enumerate(attentions):
        # Not `layer_idx`, which pruning or repeating layers leaves as it was.
        vars(attention).update(disco_state=state, disco_position=position)
        _change_class(attention, STEERED_CLASSES[family.attention])
    for layer in decoder.layers:
        if _is_stock(layer, family.layer):
            _change_class(layer, STEERED_LAYERS[family.layer])
    _compare_replacements(decoder, family, state)
    for module in outer_modules(model):
        # A model with a mask of its own, as for images, keeps it.
        if isinstance(module, GenerationMixin) and not hasattr(type(module), "create_masks_for_generate"):
            module.__dict__.setdefault("create_masks_for_generate", decoder_hooks.mask_for_generate)


def _compare_replacements(decoder: Decoder, family: Family, state: PatchState) -> None:
    """Compares any replaced code with the stock code now, because a compiled or captured pass cannot do so."""
    home = home_of(decoder)
    state.foreign_rope = not rotates_as_stock(family, state.geometry.head_dim, *home)
    for module in decoder.modules():
        if is_hub_kernel(module):
            computes_stock(module, family, *home)
    for kind in nn.Linear, family.norm:
        is_original(kind, kind.forward)
    decoder_hooks.follow_replacements(decoder)


def remove(model: nn.Module, decoder: Decoder) -> None:
    family = family_of(decoder)
    for module in model.modules():
        if module.__dict__.get("create_masks_for_generate") is decoder_hooks.mask_for_generate:
            del module.create_masks_for_generate
        if type(module) is STEERED_CLASSES[family.attention]:
            set_hooked(module, False)
            _change_class(module, family.attention)
            del module.disco_state, module.disco_position
        if type(module) is STEERED_LAYERS[family.layer]:
            _change_class(module, family.layer)


def _is_stock(module: Any, cls: Any) -> bool:
    """Whether the module runs the ``forward`` that its class has now, at most inside accelerate's wrapper."""
    return type(module) is cls and innermost_forward(module) is cls.forward


def check_reachable(decoder: Decoder, spaces: Iterable[str]) -> None:
    """Raises if a space outside attention is asked for and some layer does not run our ``forward``."""
    family = family_of(decoder)
    for space in set(spaces) & set(OUTER_SPACES):
        for index, layer in enumerate(decoder.layers):
            if not _is_stock(layer, STEERED_LAYERS[family.layer]) or not is_original(
                family.layer, family.layer.forward
            ):
                raise ValueError(f"{space!r} cannot be reached: layer {index} does not run Transformers' own forward")


def _change_class(module: Any, cls: Any) -> None:
    # accelerate keeps the bound forward on the instance, where a change of class does not reach it.
    for name in ("forward", WRAPPED_FORWARD):
        if getattr(module.__dict__.get(name), "__func__", None) is type(module).forward:
            module.__dict__[name] = types.MethodType(cls.forward, module)
    if type(module) is not cls:
        module.__class__ = cls

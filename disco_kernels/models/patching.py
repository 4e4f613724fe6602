"""Swaps one model's attention for ours, and back."""

import collections
import contextlib
import functools
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import nn
from transformers import GenerationMixin

from ..ops import attention_routes, qkv_routes
from ..ops.backends import check_name, require
from . import decoder_hooks
from .attention import STEERED_CLASSES
from .callers import LOCK
from .families import Family, attentions_of, find_decoder, geometry_of, home_of, outer_modules
from .foreign_attention import set_hooked
from .layer import OUTER_SPACES, STEERED_LAYERS
from .plain import innermost_forward, is_original
from .probes import computes_stock, rotates_as_stock
from .sharding import head_mesh
from .state import PatchState

Model = TypeVar("Model", bound=nn.Module)
_IN_EVAL_MODE: collections.Counter[nn.Module] = collections.Counter()  # training modules, by how many calls need it
BACKENDS = tuple(dict.fromkeys((*qkv_routes.BACKENDS, *attention_routes.BACKENDS)))


def patch(model: Model, backend: str = "auto") -> Model:
    """Makes this model, and no other, run its attention through disco_kernels. Returns the model.

    Parameters, state-dict keys and the configuration are untouched. Patching again only changes the backend.

    Args:
        model: A model of a supported family, with any head or adapter.
        backend: "auto" picks by shape and device. "cuda", "triton", "cublas", "flash-attn", "numba" or "torch" runs,
            or raises with the reason. What it has no kernel for is left to "auto".
    """
    check_name(backend, BACKENDS)
    require(backend, *home_of(find_decoder(model)[0]))
    with borrowed(model) as state:
        state.backend, state.permanent = backend, True
    return model


def unpatch(model: Model) -> Model:
    """Undoes ``patch``, as soon as no other thread uses it. A model that is not patched is left alone. Returns it."""
    decoder, family = find_decoder(model)
    with LOCK:
        if (state := getattr(decoder, "disco_state", None)) is not None:
            if state.callers.own() is not None:
                raise RuntimeError("the model cannot be unpatched inside a steer block")
            state.permanent = False
            _release(model, decoder, family, state)
    return model


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[PatchState]:
    """Patches the model for a while, unless it is patched already."""
    decoder, family = find_decoder(model)
    _check_attentions(decoder, family)
    with contextlib.ExitStack() as stack:
        with LOCK:
            state = getattr(decoder, "disco_state", None) or _new_state(decoder)
            state.borrowers, state.undo = state.borrowers + 1, None
            stack.callback(_give_back, model, decoder, family, state)
            _install(model, decoder, family, state)
        yield state


def _give_back(model: nn.Module, decoder: Any, family: Family, state: PatchState) -> None:
    with LOCK:
        state.borrowers -= 1
        _release(model, decoder, family, state)


def _release(model: nn.Module, decoder: Any, family: Family, state: PatchState) -> None:
    """Unpatches a model that nobody needs patched: now, or when other threads' forward passes have ended."""
    if not state.borrowers and not state.permanent:
        # A hold of this thread's own is left over from a failed pass, and kept only by its traceback.
        state.holds = {key: thread for key, thread in state.holds.copy().items() if thread != threading.get_ident()}
        state.undo = functools.partial(_remove, model, decoder, family)
        if not state.holds:
            state.undo()


def _new_state(decoder: Any) -> PatchState:
    state = decoder.disco_state = PatchState("auto", geometry_of(decoder), head_mesh(decoder))
    state.hooks = [
        decoder.register_forward_pre_hook(decoder_hooks.before_decoder, with_kwargs=True),
        decoder.register_forward_hook(decoder_hooks.after_decoder, with_kwargs=True),
    ]
    return state


def _install(model: nn.Module, decoder: Any, family: Family, state: PatchState) -> None:
    state.geometry = geometry_of(decoder)
    for position, attention in enumerate(attentions_of(decoder)):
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


def _compare_replacements(decoder: Any, family: Family, state: PatchState) -> None:
    """Done now, because a forward pass may be compiled or captured, and then cannot look at code or at values."""
    home = home_of(decoder)
    state.foreign_rope = not rotates_as_stock(family, state.geometry.head_dim, *home)
    for module in decoder.modules():
        if "_kernel_repo" in module.__dict__:
            computes_stock(module, family, *home)
    for kind in nn.Linear, family.norm:
        is_original(kind, kind.forward)
    decoder_hooks.follow_replacements(decoder)


def _remove(model: nn.Module, decoder: Any, family: Family) -> None:
    state = decoder.__dict__.pop("disco_state")
    state.undo = None
    for module in model.modules():
        if module.__dict__.get("create_masks_for_generate") is decoder_hooks.mask_for_generate:
            del module.create_masks_for_generate
        if type(module) is STEERED_CLASSES[family.attention]:
            set_hooked(module, False)
            _change_class(module, family.attention)
            del module.disco_state, module.disco_position
        if type(module) is STEERED_LAYERS[family.layer]:
            _change_class(module, family.layer)
    for hook in state.hooks:  # last, since a pass that begins meanwhile waits in the first of them
        hook.remove()


def _check_attentions(decoder: Any, family: Family) -> None:
    attentions = attentions_of(decoder)
    for index, attention in enumerate(attentions):
        if type(attention) not in (family.attention, STEERED_CLASSES[family.attention]):
            raise ValueError(
                f"layer {index}'s attention is a {type(attention).__name__}, not Transformers' "
                f"{family.attention.__name__}, and patching would drop whatever it does differently"
            )
    if len(set(attentions)) < len(attentions):
        raise ValueError("one attention module serves several layers, so their offsets cannot differ; copy it")


def _is_stock(module: Any, cls: Any) -> bool:
    """Whether the module runs the ``forward`` that its class has now, at most inside accelerate's wrapper."""
    return type(module) is cls and innermost_forward(module) is cls.forward


def check_reachable(model: nn.Module, spaces: Iterable[str]) -> None:
    """The spaces outside attention need our own layer, which a patched model has only in place of a stock one."""
    decoder, family = find_decoder(model)
    for space in set(spaces) & set(OUTER_SPACES):
        for index, layer in enumerate(decoder.layers):
            if not _is_stock(layer, STEERED_LAYERS[family.layer]) or not is_original(
                family.layer, family.layer.forward
            ):
                raise ValueError(f"{space!r} cannot be reached: layer {index} does not run Transformers' own forward")


def _change_class(module: Any, cls: Any) -> None:
    # accelerate keeps the bound forward on the instance, where a change of class does not reach it.
    for name in ("forward", "_old_forward"):
        if getattr(module.__dict__.get(name), "__func__", None) is type(module).forward:
            module.__dict__[name] = types.MethodType(cls.forward, module)
    if type(module) is not cls:
        module.__class__ = cls


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Calls in several threads may overlap, and training resumes when the last of them ends."""
    with LOCK:
        training = [module for module in model.modules() if module.training or module in _IN_EVAL_MODE]
        _IN_EVAL_MODE.update(training)
        for module in training:
            module.training = False
    try:
        yield
    finally:
        with LOCK:
            _IN_EVAL_MODE.subtract(training)
            for module in training:
                if not _IN_EVAL_MODE[module]:
                    del _IN_EVAL_MODE[module]
                    module.training = True

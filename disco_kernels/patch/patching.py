"""Patches a model by its route, and unpatches it once nobody needs it patched."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ..models import miniature
from ..models.anatomy import anatomy_of, geometry_of, has_description
from ..models.decoder import Decoder, find_decoder, home_of
from ..ops import attention_routes, qkv_routes
from ..ops.backends import BackendUnavailable, check_name, require
from ..steering import SPACES
from . import fused_route, general_route
from .lock import LOCK
from .state import PatchState

BACKENDS = tuple(dict.fromkeys((*qkv_routes.BACKENDS, *attention_routes.BACKENDS)))
NO_DESCRIPTION = "the model's family has no fused description"


def patch[Model: nn.Module](model: Model, backend: str = "auto") -> Model:
    """Makes this model, and no other, run its attention through disco_kernels. Returns the model.

    Parameters, state-dict keys and the configuration are untouched. Patching again only changes the backend.

    Args:
        model: A causal language model from Transformers, with any head or adapter.
        backend: "auto" picks by shape and device. "cuda", "triton", "cublas", "flash-attn", "numba" or "torch" runs,
            or raises with the reason. What it has no kernel for is left to "auto".
    """
    check_name(backend, BACKENDS)
    require(backend, *home_of(find_decoder(model)))
    with borrowed(model) as state:
        if state.why_general and backend not in ("auto", "torch"):
            raise BackendUnavailable(f"the {backend!r} backend cannot run: {state.why_general}")
        state.backend, state.permanent = backend, True
    return model


def unpatch[Model: nn.Module](model: Model) -> Model:
    """Undoes ``patch``, as soon as no other thread uses it. A model that is not patched is left alone. Returns it."""
    decoder = find_decoder(model)
    with LOCK:
        if (state := getattr(decoder, "disco_state", None)) is not None:
            if state.callers.own() is not None:
                raise RuntimeError("the model cannot be unpatched inside a steer block")
            state.permanent = False
            _release(model, decoder, state)
    return model


def why_general(decoder: Decoder) -> str | None:
    """Why a decoder takes the general route, through its own modules. None if it takes the fused one."""
    if (state := getattr(decoder, "disco_state", None)) is not None:
        reason: str | None = state.why_general
        return reason
    if not has_description(decoder):
        return "the model was described with dk.describe" if "disco_names" in vars(decoder) else NO_DESCRIPTION
    if reason := fused_route.obstacle(decoder):
        return reason
    if not miniature.agrees(decoder, _patched_logits):
        return "with this configuration, the model does not compute what its family's description says"
    return None


def reachable_spaces(model: nn.Module) -> list[str]:
    decoder = find_decoder(model)
    return [space for space in SPACES if not why_general(decoder) or space in anatomy_of(decoder).sites]


def _patched_logits(model: Any, ids: Tensor) -> Tensor:
    logits: Tensor = patch(model, "torch")(input_ids=ids, use_cache=False, return_dict=True).logits
    return logits


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[PatchState]:
    """Patches the model for a while, unless it is patched already."""
    decoder = find_decoder(model)
    reason, geometry = why_general(decoder), geometry_of(decoder)  # either may run a model, so not under the lock
    with contextlib.ExitStack() as stack:
        with LOCK:
            if (state := getattr(decoder, "disco_state", None)) is None:
                state = decoder.disco_state = PatchState("auto", geometry, reason)
            state.borrowers, state.undo = state.borrowers + 1, None
            stack.callback(_give_back, model, decoder, state)
            _route(state).install(model, decoder, state)
            state.geometry = geometry
        yield state


def reach(model: nn.Module, spaces: Iterable[str], others: Iterable[str] = ()) -> None:
    """Makes a patched model ready to steer ``spaces``, or raises; and ready for whichever of ``others`` it can be."""
    decoder = find_decoder(model)
    if decoder.disco_state.why_general:
        general_route.reach(decoder, spaces, others)
    else:
        fused_route.check_reachable(decoder, spaces)


def _route(state: PatchState) -> Any:
    return general_route if state.why_general else fused_route


def _give_back(model: nn.Module, decoder: Decoder, state: PatchState) -> None:
    with LOCK:
        state.borrowers -= 1
        _release(model, decoder, state)


def _release(model: nn.Module, decoder: Decoder, state: PatchState) -> None:
    """Unpatches a model that nobody needs patched: now, or when other threads' forward passes have ended."""
    if not state.borrowers and not state.permanent:
        # A hold of this thread's own is left over from a failed pass, and kept only by its traceback.
        state.holds = {key: thread for key, thread in state.holds.copy().items() if thread != threading.get_ident()}
        state.undo = functools.partial(_remove, model, decoder)
        if not state.holds:
            state.undo()


def _remove(model: nn.Module, decoder: Decoder) -> None:
    state = vars(decoder).pop("disco_state")
    state.undo = None
    _route(state).remove(model, decoder)
    for hook in state.hooks:  # last, since a pass that begins meanwhile waits in the first of them
        hook.remove()

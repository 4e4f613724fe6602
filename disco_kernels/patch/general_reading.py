"""Reads the spaces of a model on the general route."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..models.anatomy import anatomy_of
from ..models.decoder import Decoder, home_of, layers_of
from ..models.hooks import ThreadHook, activations_in, register
from ..models.sites import Site
from ..steering.spaces import QKV_SPACES
from .general_route import before_offsets, modules_of


@contextlib.contextmanager
def reading(decoder: Decoder, space: str, batch: int, see: Callable[[int, Tensor], None]) -> Iterator[None]:
    """Calls ``see`` with each layer's number and its ``[batch, tokens, heads, head_dim]`` activations in a space.

    The hooks come after the user's own. They work on a model that is not patched, too.
    """
    anatomy = anatomy_of(decoder)
    anatomy.require([space])

    def read(index: int, site: Site, *arguments: Any) -> None:
        x = activations_in(*arguments)
        if space in (*QKV_SPACES, "post_attn"):  # the last may be read where the MLP's input gets its offsets
            x = before_offsets(decoder, x)
        x = x if site.columns is None else x[..., site.columns.to(x.device)]
        see(index, x.reshape(batch, -1, site.heads, site.head_dim))

    with contextlib.ExitStack() as hooks:
        for index, site, module in modules_of(
            decoder, anatomy.sites["post_attn_read" if space == "post_attn" else space]
        ):
            hooks.enter_context(register(module, site.is_input, ThreadHook(functools.partial(read, index, site))))
        yield


class _Finished(Exception):
    """Ends a forward pass after the last layer."""


@contextlib.contextmanager
def without_logits(decoder: Decoder) -> Iterator[None]:
    """Ends the pass after the last layer, since ``logits_to_keep`` may skip tokens. Enter it after ``reading``."""

    def stop(*arguments: Any) -> None:
        raise _Finished

    with register(layers_of(decoder)[-1], False, ThreadHook(stop)), contextlib.suppress(_Finished):
        yield


@contextlib.contextmanager
def recording_with_hooks(
    decoder: Decoder, spaces: Sequence[str], batch: int, at: tuple[Tensor, Tensor]
) -> Iterator[dict[str, Tensor]]:
    """Yields ``[tokens, layers, heads, width]`` by space, for the pass to fill. A head that a layer lacks stays 0."""
    geometry, (device, _) = decoder.disco_state.geometry, home_of(decoder)
    found = {
        space: torch.zeros(len(at[0]), *geometry.shape(space), dtype=torch.float32, device=device) for space in spaces
    }

    def see(space: str, layer: int, x: Tensor) -> None:
        found[space][:, layer, : x.shape[2], : x.shape[3]] = x[at]

    with contextlib.ExitStack() as hooks:
        for space in spaces:
            hooks.enter_context(reading(decoder, space, batch, functools.partial(see, space)))
        if spaces:
            hooks.enter_context(without_logits(decoder))
        yield found

"""Moves the keys and values of a finished call from our pages into the Transformers cache that it returns."""

from typing import Any

from torch import Tensor

from ..models.decoder import attentions_of
from .packed_decoder import PackedDecoder


def move_into(
    cache: Any, paged: list[tuple[Tensor, Tensor]], slot_mapping: list[Tensor], decoder: PackedDecoder
) -> None:
    """Moves keys and values from ``paged`` into ``cache`` a layer at a time, so that only one layer is held twice.

    ``slot_mapping`` says where ``[rows, tokens]`` are: first in the layers that keep every token, then in
    any with a sliding window.
    """
    for attention, sliding in zip(attentions_of(decoder.decoder), decoder.sliding, strict=True):
        keys, values = (part.flatten(0, 1)[slot_mapping[sliding]].transpose(1, 2) for part in paged.pop(0))
        cache.update(keys, values, attention.layer_idx)
        layer = cache.layers[attention.layer_idx]
        if layer.is_sliding:  # its window is a view, which would keep all the tokens before it
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
    if decoder.state.active is not None:
        decoder.state.active.stamp(cache)

"""A fixed steering as additions to the biases of attention's projections."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from ...steering.table import Offsets
from ..families import Family

Biases = dict[tuple[int, str], Tensor]  # by layer and projection

# The projections whose outputs a space moves. Those of a space that is their input move by their weight times it.
_OUTPUTS = {"q": "q", "k": "k", "v": "v", "attn_out": "o", "post_attn": "o"}
_INPUTS = {"attn_in": "qkv", "head_out": "o"}


def check_expressible(spaces: Iterable[str], family: Family, as_adapter: bool) -> None:
    for space in spaces:
        projections = (_OUTPUTS | _INPUTS).get(space)
        if projections is None:
            other = "; Steering.save_gguf writes it for llama.cpp" * (space == "residual")
            raise ValueError(f"{space!r} lies beyond attention, so its projections' biases cannot express it{other}")
        if space == "post_attn" and family.after_attention:
            raise ValueError(f"{family.name} has a norm between o_proj and {space!r}, so no bias can express it")
        if not as_adapter and (missing := [p for p in projections if p not in family.biases]):
            raise ValueError(
                f"{family.name} cannot have a bias on {missing[0]}_proj, so no checkpoint can express {space!r}; "
                "an adapter can"
            )


def biases_of(offsets: Offsets, space: str, weight: Callable[[int, str], Tensor]) -> Biases:
    return {
        (layer, name): weight(layer, name).float() @ offset if space in _INPUTS else offset
        for layer, offset in enumerate(offsets.fold(space, torch.device("cpu")).detach().flatten(1))
        for name in (_OUTPUTS | _INPUTS)[space]
    }


def total(spaces: Mapping[str, Biases]) -> Biases:
    summed: Biases = {}
    for biases in spaces.values():
        for place, added in biases.items():
            summed[place] = added + summed.get(place, 0.0)
    return summed

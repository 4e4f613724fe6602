"""The record that a steer block leaves on a KV cache, by which a later block knows whether it may continue it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .state import is_recording

NEVER = 2**62


class Origin:
    """One for each block. Values are tensors, so that compiled code does not depend on them."""

    def __init__(self, device: torch.device) -> None:
        self.open = False
        self.digest = self.steered_from = torch.tensor(NEVER, device=device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self  # a copy of a cache came from the same block

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"open": False}


class Stamp(NamedTuple):
    """A cache's ``disco_stamp``: who last wrote to it, with which offsets, and a number for each token it then held."""

    origin: Origin
    digest: Tensor
    sample: Tensor | None

    @classmethod
    def of(cls, cache: Any, origin: Origin) -> "Stamp":
        # A CUDA graph's next replay would overwrite a sample taken inside it.
        return cls(origin, origin.digest, None if is_recording(origin.digest.device) else _sample(cache))

    def is_intact(self, cache: Any) -> bool:
        """Whether each row is the start of one that was stamped: cropping and reordering are fine, refilling is not."""
        if self.sample is None or is_recording(self.digest.device) or (now := _sample(cache)) is None:
            return True
        length = min(int(cache.get_seq_length()), now.shape[1])
        stamped = {tuple(row) for row in self.sample[:, :length].tolist()}
        return all(tuple(row) in stamped for row in now[:, :length].tolist())


def _sample(cache: Any) -> Tensor | None:
    """From the deepest layer that keeps every token, whose values depend on the steering of all before it."""
    layers = [layer for layer in cache.layers if not layer.is_sliding] or cache.layers
    values = layers[-1].values if layers else None
    return None if values is None or values.ndim != 4 else values.detach()[..., 0].amax(1)

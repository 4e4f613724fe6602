"""The record that a steer block leaves on a KV cache, by which a later block knows whether it may continue it."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .state import is_recording

NEVER = 2**62


class Origin:
    """One for each block. Values are tensors, so that compiled code does not depend on them."""

    def __init__(self, device: torch.device) -> None:
        self.open = False
        self.digest = self.steered_from = torch.tensor(NEVER, device=device)
        self.unsampled: weakref.WeakSet[Stamp] = weakref.WeakSet()

    def close(self) -> None:
        """From now on others can write to its caches, so it notes what they hold."""
        self.open = False
        for stamp in list(self.unsampled):
            stamp.settle()
        self.unsampled.clear()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self  # a copy of a cache came from the same block

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"open": False, "unsampled": None}


class Stamp:
    """A cache's ``disco_stamp``: who last wrote to it, with which offsets, and a number for each token it then held.

    Reading those numbers takes longer the longer the cache, so it waits until the block closes or the cache is copied.
    """

    def __init__(self, cache: Any, origin: Origin) -> None:
        self.origin, self.digest = origin, origin.digest
        self.sample: Tensor | None = None
        self._cache: Any = None
        if not is_recording(origin.digest.device):  # a graph's later replays would not renew it
            self._cache = weakref.ref(cache)
            origin.unsampled.add(self)

    def settle(self) -> None:
        if self._cache is not None and (cache := self._cache()) is not None:
            self.sample = _sample(cache)
        self._cache = None

    def __getstate__(self) -> dict[str, Any]:
        self.settle()
        return self.__dict__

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

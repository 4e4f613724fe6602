"""The record that a steer block leaves on a KV cache, by which a later block knows whether it may continue it."""

import contextlib
import secrets
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .lock import LOCK
from .recording import is_recording

NEVER = 2**62


class Origin:
    """Identifies a steer block in its stamps. Values are tensors, so that compiled code does not depend on them."""

    def __init__(self, device: torch.device) -> None:
        self.users = 0  # the block itself, and calls that began in it
        self.identity = torch.tensor(secrets.randbelow(NEVER), device=device)
        self.digest = self.steered_from = torch.tensor(NEVER, device=device)
        self.unsampled: weakref.WeakSet[Stamp] = weakref.WeakSet()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Counts a user of the block. When the last leaves, its caches are sampled, since later writes go unseen."""
        with LOCK:
            self.users += 1
        try:
            yield
        finally:
            with LOCK:
                self.users -= 1
                stamps = [] if self.users else list(self.unsampled)
            for stamp in stamps:
                stamp.settle()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self  # a copy of a cache came from the same block

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"users": 0, "unsampled": None}


class Stamp:
    """A cache's ``disco_stamp``: who last wrote to it, with which offsets, and a number for each token it then held.

    Reading those numbers takes longer the longer the cache, so it waits until the block closes, or the cache is
    copied or continued with no steering.
    """

    def __init__(self, cache: Any, origin: Origin) -> None:
        self.origin, self.digest = origin, origin.digest
        self.sample: Tensor | None = None
        self._cache: Any = None
        if not is_recording(origin.digest.device):  # a graph's later replays would not renew it
            self._cache = weakref.ref(cache)
            with LOCK:
                origin.unsampled.add(self)
            if not origin.users:  # the block has ended during another thread's pass
                self.settle()

    def settle(self) -> None:
        reference, self._cache = self._cache, None
        if reference is not None and (cache := reference()) is not None:
            self.sample = _sample(cache)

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
    """A number for each cached token, from the deepest layer that keeps all: it shows the most of the steering."""
    filled = [layer for layer in cache.layers if isinstance(getattr(layer, "values", None), Tensor)]
    layers = [layer for layer in filled if not layer.is_sliding] or filled
    values = layers[-1].values if layers else None
    return None if values is None or values.ndim != 4 else values.detach()[..., 0].amax(1)

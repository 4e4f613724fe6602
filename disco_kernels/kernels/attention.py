"""The arguments that every implementation of attention takes. Tensors are ``[batch, tokens, heads, head_dim]``."""

from typing import NamedTuple

import torch
from torch import Tensor


class Scoring(NamedTuple):
    """How a query weighs keys. The last query lines up with the last key in use."""

    scale: float
    softcap: float = 0.0  # 0 is none
    left: int = -1  # how many keys before its own a query sees; -1 is all
    right: int = -1  # and after it; 0 is causal


class Layout(NamedTuple):
    """Which keys each row of a batch uses, in memory linear in the tokens."""

    key_count: Tensor | None = None  # [1 or batch]: the keys in use, if not all
    first_key: Tensor | None = None  # [1 or batch, 1 or queries]: earlier keys are padding, or another sequence's
    key_mask: Tensor | None = None  # bool [batch, keys]: false for a key that no query sees

    def to(self, device: torch.device) -> "Layout":
        return Layout(*[None if tensor is None else tensor.to(device) for tensor in self])

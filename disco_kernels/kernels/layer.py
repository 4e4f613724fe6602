"""The arguments of the kernels for the rest of a decoder layer."""

from typing import NamedTuple

from torch import Tensor


class Norm(NamedTuple):
    """RMSNorm that scales by ``weight + shift``."""

    weight: Tensor
    epsilon: float
    shift: float

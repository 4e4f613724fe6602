"""Launcher for the norm that some families put on each head of q and k, and RoPE after it."""

from torch import Tensor

from ..layer import Norm
from ..qkv import NONE, Epilogue, Outputs
from .qkv import run_epilogue


def norm_and_rotate(q: Tensor, k: Tensor, norms: tuple[Norm, Norm], epilogue: Epilogue, out: Outputs) -> None:
    """``q`` and ``k`` are laid out as ``out``'s are, and may be the same tensors."""
    run_epilogue((q.flatten(2), k.flatten(2)), norms, epilogue._replace(offsets=NONE), out, True)

"""Lenses that read the residual stream as tokens, and views of what a steering does inside a model."""

from .diagnostics import diagnose
from .heads import attention_shift, value_tokens
from .lens import Lens, LogitLens
from .normed import NormedLens, unembedding_norms
from .tuned import TunedLens

__all__ = [
    "Lens", "LogitLens", "NormedLens", "TunedLens", "attention_shift", "diagnose", "unembedding_norms", "value_tokens",
]  # fmt: skip

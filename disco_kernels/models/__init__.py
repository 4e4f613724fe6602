"""Attention modules, patching and steering: the only code that knows a model's insides."""

from ..ops.slow_paths import SlowPathWarning
from .exports import export
from .patching import patch, unpatch
from .steer import Live

__all__ = ["Live", "SlowPathWarning", "export", "patch", "unpatch"]

"""Changes a model so that it can be steered, and keeps track of whose steering applies."""

from ..ops.slow_paths import SlowPathWarning
from .patching import patch, unpatch
from .steer import Live

__all__ = ["Live", "SlowPathWarning", "patch", "unpatch"]

"""Public functions on tensors: validation, the choice of backend, and registration with torch.library."""

from .qkv import qkv_steer

__all__ = ["qkv_steer"]

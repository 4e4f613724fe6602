"""Public functions on tensors: validation, the choice of backend, and registration with torch.library."""

from . import proofs  # noqa: F401 (it puts the GPU kernels on trial)
from .attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from .attention_packed import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from .backends import BackendUnavailable
from .qkv import qkv_steer

__all__ = [
    "BackendUnavailable",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "qkv_steer",
]

"""Which backends can run where, and why not."""

import functools
import importlib
from collections.abc import Sequence

import torch

from ..kernels.cards import card_of
from ..kernels.cpu import native
from .slow_paths import Obstacle
from .verdicts import in_brief

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_NO_LAUNCHER = "Triton could not build its launcher"


class BackendUnavailable(RuntimeError):
    """A backend that was asked for by name cannot run here."""


def check_name(backend: str, known: Sequence[str]) -> None:
    if backend not in known:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(known)}")


def require(backend: str, device: torch.device, dtype: torch.dtype) -> None:
    if reason := obstacle(backend, device, dtype):
        raise BackendUnavailable(f"the {backend!r} backend cannot run: {reason}")


@functools.cache
def obstacle(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a backend cannot run on such tensors, or None if it can."""
    if backend in ("auto", "torch"):
        return None
    if backend == "numba":
        return _numba_obstacle(device, dtype)
    if dtype not in KERNEL_DTYPES:
        return f"it takes bfloat16, float16 and float32, not {dtype}"
    if device.type == "cuda":
        if torch.version.hip:
            return "it needs an NVIDIA GPU"
        if (capability := card_of(device).capability) < 80:
            return f"it needs an Ampere or newer GPU (sm_80), and this is sm_{capability}"
    if backend == "flash-attn":
        return _flash_attn_obstacle(device, dtype)
    return _cuda_obstacle(device) if backend == "cuda" else _triton_obstacle(device)


def _triton_obstacle(device: torch.device) -> str | None:
    try:
        common = importlib.import_module("disco_kernels.kernels.triton.common")
    except ImportError as error:
        return f"Triton could not be imported ({error})"
    if device.type in ("cuda", "cpu") and common.INTERPRETED.value:
        return None
    if device.type == "cuda":
        return _launcher_failure()
    return f"the tensors are on {device}, and Triton needs a CUDA GPU, or TRITON_INTERPRET=1 for CPU tensors"


@functools.cache
def _launcher_failure() -> str | None:
    """Why Triton cannot build its C launcher, or None. It is never stored, so installing a compiler mends it."""
    try:
        importlib.import_module("triton.runtime").driver.active.get_current_device()
    except Exception as error:  # it asserts, or passes on whatever the compiler or the loader raised
        return f"{_NO_LAUNCHER} ({in_brief(error)})"
    return None


def compiler_obstacle(device: torch.device, dtype: torch.dtype) -> Obstacle | None:
    if (reason := obstacle("triton", device, dtype)) and reason.startswith(_NO_LAUNCHER):
        return Obstacle("Triton kernels", reason, "Install a C compiler, such as gcc, and Python's headers.")
    return None


def _numba_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"the tensors are on {device}, not on the CPU"
    if dtype not in native.DTYPES:
        return f"it takes bfloat16 and float32, not {dtype}"
    return _numba_failure()


@functools.cache
def _numba_failure() -> str | None:
    try:
        native.library()
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
    return None


def _cuda_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the tensors are on {device}, not on a CUDA GPU"
    try:
        importlib.import_module("disco_kernels.kernels.cuda.nvrtc")
        status, *_ = importlib.import_module("cuda.bindings.nvrtc").nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        return f"cuda.core or NVRTC could not be loaded ({error})"
    return f"NVRTC answered {status!r}" if status else None


def _flash_attn_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or dtype == torch.float32:
        return f"it takes bfloat16 and float16 on a CUDA GPU, not {dtype} on {device}"
    try:
        importlib.import_module("disco_kernels.kernels.flash_attn")
    except ImportError as error:
        return f"the flash-attn extra is not installed ({error})"
    return None

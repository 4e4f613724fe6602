"""What keeps a model from a fast path, and the one warning that says so."""

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..kernels.cpu.native import DTYPES
from ..models.decoder import Decoder, home_of
from ..models.families import described_family
from ..ops import slow_paths
from ..ops.backends import compiler_obstacle, obstacle
from ..ops.choice import kernel_backends
from ..ops.slow_paths import Obstacle

_TOLD: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
_INSTALLS = {
    "triton": ("Triton kernels", "Use an NVIDIA Ampere or newer GPU and a CUDA build of PyTorch, in 16 or 32 bits."),
    "cuda": ("CUDA kernels for decoding", "Install a cuda-core and a cuda-bindings that fit each other and PyTorch."),
    "numba": ("CPU kernels", "Reinstall numba, and use PyTorch's own build for Linux or macOS."),
}


def machine_obstacles(backend: str, device: torch.device, dtype: torch.dtype) -> Iterator[Obstacle]:
    if backend == "torch":
        yield Obstacle("kernels", "the model is patched with backend='torch'", "Patch it with backend='auto'.")
    elif not kernel_backends(device.type):
        yield Obstacle("kernels", f"there are none for {device.type} devices", "Use a CUDA GPU or the CPU.")
    elif device.type == "cpu" and dtype not in DTYPES:
        yield Obstacle("CPU kernels", f"the model is in {dtype}", "Load it with dtype='bfloat16' or 'float32'.")
    else:
        for name in kernel_backends(device.type):
            if reason := obstacle(name, device, dtype):
                yield compiler_obstacle(device, dtype) or Obstacle(_INSTALLS[name][0], reason, _INSTALLS[name][1])
                return  # where Triton cannot run, that is the cause to mend first


def warn_once(decoder: Decoder, obstacles: Iterable[Obstacle | None]) -> None:
    """Warns of obstacles, once for each model and cause, unless the user has named a backend.

    A family with no fused description has lost nothing, since it never had a faster path.
    """
    if decoder.disco_state.backend != "auto" or described_family(decoder) is None:
        return
    told = _TOLD.setdefault(decoder, set())
    for each in obstacles:
        if each is not None and each.cause not in told:
            told.add(each.cause)
            if (missing := compiler_obstacle(*home_of(decoder))) and missing.cause == each.cause:
                slow_paths.tell_once(missing)  # the ops say so too
            else:
                slow_paths.warn(each)

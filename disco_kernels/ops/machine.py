"""What a verdict or a timing on a card depends on: the card, its driver, the compilers and our kernels' source."""

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import re
from pathlib import Path

import torch

from ..kernels.cards import card_of
from ..kernels.cuda import SOURCES

_PACKAGE = Path(__file__).parents[1]
_SOURCES = ("kernels/*.py", "kernels/triton/*.py", "kernels/cuda/*.py", "kernels/reference/*.py", "ops/trials/*.py")


def card_name(device: torch.device) -> str:
    """The card's name, with its number of SMs, which tells the MIG slices of one card apart."""
    card, name = card_of(device), torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    return re.sub(r"[^a-z0-9]+", "-", f"{name} sm{card.capability} {card.num_sms}".lower())


@functools.cache
def versions() -> dict[str, str]:
    found = {"driver": _driver(), "torch": str(torch.__version__), "kernels": _source_digest()}
    for package in "cuda-core", "cuda-bindings":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    with contextlib.suppress(ImportError):  # by its module, since PyTorch has shipped it under several names
        found["triton"] = importlib.import_module("triton").__version__
    with contextlib.suppress(ImportError, RuntimeError):
        found["nvrtc"] = "{1}.{2}".format(*importlib.import_module("cuda.bindings.nvrtc").nvrtcVersion())
    return found


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _driver() -> str:
    """The kernel module's release, or where there is none to read, as under WSL, the CUDA version that it offers."""
    with contextlib.suppress(OSError):
        if release := re.search(r"\b\d{3,}\.\d+[.\d]*", Path("/proc/driver/nvidia/version").read_text()):
            return release[0]
    with contextlib.suppress(ImportError, RuntimeError):
        return f"CUDA {importlib.import_module('cuda.bindings.driver').cuDriverGetVersion()[1]}"
    return "unknown"


def _source_digest() -> str:
    paths = [path for pattern in _SOURCES for path in sorted(_PACKAGE.glob(pattern))] + sorted(SOURCES.glob("*.cu*"))
    return digest("".join(path.read_text(encoding="utf-8") for path in paths))

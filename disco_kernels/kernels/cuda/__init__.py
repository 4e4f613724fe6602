"""Compiles and launches the CUDA sources in csrc/."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
# Inside the package once installed; beside it in a checkout.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

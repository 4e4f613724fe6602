"""Bakes a steering into files that other software loads with none of this library."""

from .exporting import export

__all__ = ["export"]

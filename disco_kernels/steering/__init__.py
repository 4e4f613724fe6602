"""Steering vectors, their file format and the offset table. Nothing here knows about models or kernels."""

from .spaces import SPACES, Geometry
from .steering import Steering

__all__ = ["SPACES", "Geometry", "Steering"]

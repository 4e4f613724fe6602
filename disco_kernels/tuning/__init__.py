"""From examples of a concept to a steering, and how well it works."""

from .estimation import estimate

__all__ = ["estimate"]

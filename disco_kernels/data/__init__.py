"""Examples of a concept, and the tokens that they become."""

from .pairs import Pair

__all__ = ["Pair"]

"""Examples of a concept, and the tokens that they become."""

from .collection import Pairs
from .loading import load_pairs
from .pairs import Pair

__all__ = ["Pair", "Pairs", "load_pairs"]

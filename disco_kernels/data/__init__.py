"""Examples of a concept, and the tokens that they become."""

from .collection import Pairs
from .loading import load_pairs
from .pairs import Pair
from .texts import load_texts

__all__ = ["Pair", "Pairs", "load_pairs", "load_texts"]

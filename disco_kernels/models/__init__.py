"""What a model is made of: its decoder, its family, where its spaces are, and how it makes logits."""

from .anatomy import describe

__all__ = ["describe"]

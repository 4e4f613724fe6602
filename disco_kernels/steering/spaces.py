"""The spaces that can be steered, and their shapes in a given model."""

from dataclasses import dataclass

SPACES = ("q", "k", "v")


def check_space(space: str) -> None:
    if space not in SPACES:
        raise ValueError(f"unknown space {space!r}; the spaces are {', '.join(SPACES)}")


@dataclass(frozen=True)
class Geometry:
    """The sizes of a model that decide whether a steering fits it."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int

    def shape(self, space: str) -> tuple[int, int, int]:
        """The ``[layers, heads, width]`` of a space's vectors."""
        check_space(space)
        return self.layers, self.heads if space == "q" else self.kv_heads, self.head_dim

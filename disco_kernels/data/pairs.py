"""One example of a concept."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

Prompt = str | Sequence[Mapping[str, str]]


class Pair(NamedTuple):
    """A prompt, as text or as chat messages, with an answer that shows the concept and one that does not."""

    prompt: Prompt
    positive: str
    negative: str

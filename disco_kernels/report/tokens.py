"""Tokens as short, visible text."""

import functools
from collections.abc import Callable
from typing import Any

_SIGNS = {"\n": "\\n", "\t": "\\t", "\r": "\\r", " ": "\N{OPEN BOX}"}


def visible(text: str) -> str:
    """White space shows, and no control character reaches a terminal."""
    return "".join(_SIGNS.get(c) or (c if c.isprintable() else ascii(c)[1:-1]) for c in text)


def labeller(tokenizer: Any) -> Callable[[int], str]:
    @functools.cache
    def label(token: int) -> str:
        # A model may have more tokens than its tokenizer.
        if (piece := tokenizer.convert_ids_to_tokens(token)) is None:
            return f"#{token}"
        text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
        if piece.startswith("\N{LOWER ONE EIGHTH BLOCK}") and len(text) < len(piece):  # decoding drops a first space
            text = " " + text
        return visible(piece if not text or "\N{REPLACEMENT CHARACTER}" in text else text)

    return label

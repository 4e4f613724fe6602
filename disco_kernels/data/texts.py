"""Plain texts, for training and measuring lenses, and the windows of tokens that they become."""

import os
import random
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .columns import normal
from .rows import is_json, json_rows, read_text

Texts = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# Long texts are tokenised in pieces, and only as many as are needed. A piece ends before white space if it can.
_PIECE = re.compile(r".{1,4000}\Z|.{2000,4000}(?=\s)|.{1,4000}", re.DOTALL)


def load_texts(*paths: str | os.PathLike[str]) -> list[str]:
    """One text for each plain file, and for each ``text`` field of a JSON or JSON Lines file."""
    texts: list[str] = []
    for path in map(Path, paths):
        content = read_text(path)
        found = list(_text_fields(path, content)) if is_json(path) else [content]
        if not any(map(str.strip, found)):
            raise ValueError(f"{path} holds no text")
        texts += filter(str.strip, found)
    return texts


def _text_fields(path: Path, content: str) -> Iterable[str]:
    for row in json_rows(path, content):
        values = [cell for name, cell in zip(row.header, row.cells, strict=True) if normal(name) == "text"]
        if row.header and (len(values) != 1 or not isinstance(values[0], str | None)):
            raise ValueError(f"{path}, {row.place}: expected one field named text, with text in it")
        yield from filter(None, values)


def token_windows(tokenizer: Any, texts: Texts, length: int, most_tokens: int, seed: int) -> np.ndarray:
    """Shuffled ``[windows, length]``, from a sample of the texts. Shorter texts give one shorter window.

    A window begins with a BOS if the tokenizer adds one. Control tokens that a text spells out stay text.
    """
    pieces: list[tuple[str, bool]] = []
    for item in [texts] if isinstance(texts, str | os.PathLike) else texts:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"texts must be strings or paths, not {type(item).__name__}")
        for text in [item] if isinstance(item, str) else load_texts(item):
            pieces += [(found[0], found.end() == len(text)) for found in _PIECE.finditer(text) if found[0].strip()]
    if not pieces:
        raise ValueError("there is no text to read")
    order = random.Random(seed)
    order.shuffle(pieces)
    bos = [tokenizer.bos_token_id] if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] else []
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    runs, count, body = [], 0, length - len(bos)
    for first in range(0, len(pieces), 64):
        batch, ends = zip(*pieces[first : first + 64], strict=True)
        encoded = tokenizer(list(batch), add_special_tokens=False, split_special_tokens=True, verbose=False)
        runs += [np.array(ids + end * last, np.int64) for ids, last in zip(encoded["input_ids"], ends, strict=True)]
        if (count := count + sum(map(len, runs[first:]))) >= max(most_tokens, body):
            break
    body = min(body, count)
    windows = np.concatenate(runs)[: count // body * body].reshape(-1, body)
    chosen = order.sample(range(len(windows)), min(len(windows), -(-most_tokens // length)))
    return np.concatenate([np.full((len(chosen), len(bos)), bos or 0, np.int64), windows[chosen]], 1)

"""Plain texts, for training and measuring lenses, and the windows of tokens that they become."""

import os
import random
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .columns import normal
from .layouts import is_mistral_common
from .rows import Row, frame_rows, is_frame, is_json, json_rows, read_text

Texts = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# Long texts are tokenised in pieces, and only as many as are needed. A piece ends before white space if it can.
_PIECE = re.compile(r".{1,4000}\Z|.{2000,4000}(?=\s)|.{1,4000}", re.DOTALL)


def load_texts(*paths: str | os.PathLike[str]) -> list[str]:
    """One text for each plain file, and for each ``text`` field of a JSON or JSON Lines file."""
    texts: list[str] = []
    for path in map(Path, paths):
        content = read_text(path)
        found = list(_text_fields(path, json_rows(path, content))) if is_json(path) else [content]
        if not any(map(str.strip, found)):
            raise ValueError(f"{path} holds no text")
        texts += filter(str.strip, found)
    return texts


def _text_fields(source: Path | str, rows: Iterable[Row]) -> Iterable[str]:
    for row in rows:
        values = [cell for name, cell in zip(row.header, row.cells, strict=True) if normal(name) == "text"]
        if row.header and (len(values) != 1 or not isinstance(values[0], str | None)):
            raise ValueError(f"{source}, {row.place}: expected one field named text, with text in it")
        yield from filter(None, values)


class Sample:
    """Shuffled pieces of the texts, tokenised until there are ``most_tokens``. Control tokens in them stay text."""

    def __init__(self, tokenizer: Any, texts: Texts, most_tokens: int, seed: int) -> None:
        pieces, self._order = _pieces(texts), random.Random(seed)
        self._order.shuffle(pieces)
        self._bos = [tokenizer.bos_token_id] if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] else []
        self._eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._runs: list[tuple[np.ndarray, bool]] = []
        as_text = {} if is_mistral_common(tokenizer) else {"split_special_tokens": True}  # Mistral's always does
        count = 0
        while len(self._runs) < len(pieces) and count < most_tokens:
            batch, ends = zip(*(pieces[len(self._runs) : len(self._runs) + 64]), strict=True)
            encoded = tokenizer(list(batch), add_special_tokens=False, verbose=False, **as_text)
            self._runs += zip((np.array(ids, np.int64) for ids in encoded["input_ids"]), ends, strict=True)
            count += sum(map(len, encoded["input_ids"]))

    def tokens(self) -> np.ndarray:
        return np.concatenate([run for run, _ in self._runs])

    def windows(self, length: int, count: int) -> np.ndarray:
        """At most ``[count, length]``, each with a BOS if the tokenizer adds one. An EOS ends each text."""
        stream = np.concatenate([np.append(run, self._eos * ends).astype(np.int64) for run, ends in self._runs])
        body = min(length - len(self._bos), len(stream))
        windows = stream[: len(stream) // body * body].reshape(-1, body)
        chosen = windows[self._order.sample(range(len(windows)), min(len(windows), count))]
        return np.concatenate([np.full((len(chosen), len(self._bos)), self._bos or 0, np.int64), chosen], 1)


def _pieces(texts: Texts) -> list[tuple[str, bool]]:
    """The texts cut into pieces, each with whether it ends its text."""
    if isinstance(texts, Mapping):
        raise TypeError(f"texts must be strings or paths, not a mapping with the keys {list(texts)!r:.80}")
    if is_frame(texts):
        texts = _text_fields("the table", frame_rows(texts))
    pieces = []
    for item in [texts] if isinstance(texts, str | os.PathLike) else texts:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"texts must be strings or paths, not {type(item).__name__}")
        if isinstance(item, str) and len(item) < 256 and os.path.isfile(item):  # noqa: PTH113 (it never raises)
            raise ValueError(f"{item!r} names a file, but a string is read as text: pass load_texts({item!r})")
        for text in [item] if isinstance(item, str) else load_texts(item):
            pieces += [(found[0], found.end() == len(text)) for found in _PIECE.finditer(text) if found[0].strip()]
    if not pieces:
        raise ValueError("there is no text to read")
    return pieces

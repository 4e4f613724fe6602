"""Notices rows that end before their ``start``, and so are not steered at all."""

import warnings
from typing import Any

from torch import Tensor


class Reach:
    """A tally over forward passes. It stays on the device until the report, so that no pass waits for it."""

    def __init__(self) -> None:
        self._missed: Any = 0
        self._reached: Tensor | None = None  # for each row of the batch under way
        self.complete = True  # compiled and captured passes cannot be counted

    def add(self, slots: Tensor, continues: bool) -> None:
        """``slots [batch, tokens]`` is negative where a token is not steered."""
        reached, before = slots.amax(1) >= 0, self._reached
        if before is not None and not continues:
            self._missed = self._missed + (~before).sum()
        elif before is not None and before.shape == reached.shape:
            reached = reached | before
        self._reached = reached

    def report(self) -> None:
        if self.complete and self._reached is not None:
            warn_of_missed_rows(int(self._missed + (~self._reached).sum()))


def warn_of_missed_rows(count: int) -> None:
    if count:
        warnings.warn(
            f"{count:,} {'row' if count == 1 else 'rows'} ended before start= and got no steering at all. start counts "
            "each row's own tokens, without padding: to begin at the last token of each prompt, pass "
            "start=attention_mask.sum(1) - 1",
            stacklevel=2,
        )

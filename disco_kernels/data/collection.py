"""The examples of one concept."""

import operator
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar, overload

from .columns import PROMPTS, normal
from .items import Answered, Item, as_answered, as_item, prompt_key
from .pairs import Pair
from .rows import frame_rows, is_frame
from .splitting import choose_share

T = TypeVar("T")


class Pairs(Sequence[Pair]):
    """A sequence of `Pair`. An item may hold more answers than its pair shows: `positives` and `negatives` list all.

    An example whose prompt has no answer of the other class belongs to no item, and is only in those two lists.
    """

    _items: list[Item]
    _lone: tuple[list[Answered], list[Answered]]

    def __init__(self, pairs: Iterable[Pair] = ()) -> None:
        if is_frame(pairs):
            from .loading import load_pairs  # which imports this module

            pairs = load_pairs(pairs)
        if isinstance(pairs, Pairs):
            self._items, self._lone = pairs._items, pairs._lone
        else:
            self._items = [as_item(pair, f"pairs[{index}]") for index, pair in enumerate(_listed(pairs, "pairs"))]
            self._lone = ([], [])

    @classmethod
    def from_items(
        cls, items: Iterable[Item], positives: Iterable[Answered] = (), negatives: Iterable[Answered] = ()
    ) -> "Pairs":
        """From pieces that are already checked: items, and examples that belong to no item."""
        pairs = cls()
        pairs._items, pairs._lone = list(items), (list(positives), list(negatives))
        return pairs

    @classmethod
    def unpaired(cls, positives: Iterable[Any], negatives: Iterable[Any]) -> "Pairs":
        """From two lists of texts, of (prompt, answer), or of conversations that end in the assistant's answer.

        A DataFrame gives its one column, or its prompt column with the other as the answer.
        """
        sides = []
        for name, values in (("positives", positives), ("negatives", negatives)):
            listed = _frame_examples(values, name) if is_frame(values) else _listed(values, name)
            sides.append([as_answered(value, f"{name}[{index}]") for index, value in enumerate(listed)])
            if not sides[-1]:
                raise ValueError(f"{name} is empty: both classes need at least one example")
        return match(*sides)

    @property
    def positives(self) -> list[Answered]:
        """Every positive example, as (prompt, answer)."""
        return [(item.pair.prompt, answer) for item in self._items for answer in item.positives] + self._lone[0]

    @property
    def negatives(self) -> list[Answered]:
        """Every negative example, as (prompt, answer)."""
        return [(item.pair.prompt, answer) for item in self._items for answer in item.negatives] + self._lone[1]

    @property
    def categories(self) -> list[str | None]:
        """Each item's category."""
        return [item.category for item in self._items]

    def answers(self, index: int) -> tuple[list[str], list[str]]:
        """All of one item's positive answers, and all its negative ones."""
        item = self._items[operator.index(index)]
        return list(item.positives), list(item.negatives)

    def split(self, fraction: float, seed: int = 0) -> tuple["Pairs", "Pairs"]:
        """Two parts that share no prompt, the first with `fraction` of each category's prompts."""
        if not isinstance(fraction, Real):
            raise TypeError(f"fraction must be a number, not {fraction!r}")
        if not 0 < float(fraction) < 1:
            raise ValueError(f"fraction must be above 0 and below 1, not {fraction}")
        rng = random.Random(_integer(seed, "seed"))
        items = [(_item_key(item), item) for item in self._items if not item.dealt]
        dealt = Pairs.from_items((item for item in self._items if item.dealt), *self._lone)
        sides = [[(_example_key(one), one) for one in side] for side in (dealt.positives, dealt.negatives)]

        # Prompts with one class only are shared out class by class, so that each part gets both classes.
        positive, negative = ({key for key, _ in side} for side in sides)
        both = dict.fromkeys(positive & negative) | {key: item.category for key, item in items}
        first = choose_share(both, fraction, rng)
        for keys in (positive, negative):
            first |= choose_share(dict.fromkeys(keys - both.keys()), fraction, rng)

        def part(is_first: bool) -> Pairs:
            paired = Pairs.from_items(item for key, item in items if (key in first) == is_first)
            whole = paired + match(*([one for key, one in side if (key in first) == is_first] for side in sides))
            if not (whole.positives and whole.negatives):
                raise ValueError(f"cannot split {self!r}: each class needs at least two different prompts or texts")
            return whole

        return part(True), part(False)

    def sample(self, count: int, seed: int = 0) -> "Pairs":
        """At most `count` items, in their order; and at most `count` of each class's examples that are in no item."""
        if _integer(count, "count") < 0:
            raise ValueError(f"count must not be negative, but is {count}")
        rng = random.Random(_integer(seed, "seed"))

        def some(values: list[T]) -> list[T]:
            return [values[index] for index in sorted(rng.sample(range(len(values)), min(count, len(values))))]

        return Pairs.from_items(some(self._items), some(self._lone[0]), some(self._lone[1]))

    def select(self, indices: Iterable[int]) -> "Pairs":
        """Those items, with all their answers."""
        return Pairs.from_items(self._items[index] for index in indices)

    @overload
    def __getitem__(self, index: int) -> Pair: ...
    @overload
    def __getitem__(self, index: slice) -> "Pairs": ...
    def __getitem__(self, index: int | slice) -> "Pair | Pairs":
        if isinstance(index, slice):
            # Lone examples are cut at the same place, so that pairs[:n] + pairs[n:] loses nothing.
            return Pairs.from_items(self._items[index], self._lone[0][index], self._lone[1][index])
        return self._items[index].pair

    def __len__(self) -> int:
        return len(self._items)

    def __bool__(self) -> bool:
        return bool(self._items) or any(self._lone)

    def __add__(self, other: Iterable[Pair]) -> "Pairs":
        more = Pairs(other)
        return Pairs.from_items(self._items + more._items, *map(operator.add, self._lone, more._lone))

    def __radd__(self, other: Iterable[Pair]) -> "Pairs":
        return Pairs(other) + self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pairs):
            return NotImplemented
        return (self._items, self._lone) == (other._items, other._lone)

    def __repr__(self) -> str:
        return f"Pairs(items={len(self)}, positives={len(self.positives)}, negatives={len(self.negatives)})"


def match(positives: Iterable[Answered], negatives: Iterable[Answered]) -> Pairs:
    """Makes one item of the examples that share a prompt. Texts with no prompt are dealt out by position."""
    groups: dict[str, tuple[list[Answered], list[Answered]]] = {}
    for side, examples in enumerate((positives, negatives)):
        for example in examples:
            groups.setdefault(prompt_key(example[0]), ([], []))[side].append(example)
    items = []
    lone: tuple[list[Answered], list[Answered]] = ([], [])
    for key, (good, bad) in groups.items():
        if not (good and bad):
            lone[0].extend(good)
            lone[1].extend(bad)
            continue
        hands = 1 if key else min(len(good), len(bad))
        for hand in range(hands):
            yes, no = (tuple(answer for _, answer in examples[hand::hands]) for examples in (good, bad))
            items.append(Item(Pair(good[hand][0], yes[0], no[0]), yes, no, dealt=not key))
    return Pairs.from_items(items, *lone)


def _item_key(item: Item) -> str:
    return _example_key(item.pair[:2])


def _example_key(example: Answered) -> str:
    return prompt_key(example[0]) or example[1].strip()


def _frame_examples(frame: Any, name: str) -> Iterable[Any]:
    for _, header, cells, _ in frame_rows(frame):
        is_prompt = [normal(column) in PROMPTS for column in header]
        if len(cells) == 1:
            yield cells[0]
        elif sorted(is_prompt) == [False, True]:
            yield cells if is_prompt[0] else cells[::-1]
        else:
            raise ValueError(
                f"{name} has the columns {header!r:.200}; keep only the answers, or those and one called 'prompt'"
            )


def _listed(values: Any, name: str) -> Iterable[Any]:
    if isinstance(values, str | bytes | os.PathLike | Mapping | Pair) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of examples, not {values!r:.80}")
    return values


def _integer(value: Any, name: str) -> int:
    if not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return int(value)

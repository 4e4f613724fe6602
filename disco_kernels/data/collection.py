"""The examples of one concept."""

import operator
import random
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, overload

from .items import Answered, Item, as_item, prompt_key
from .pairs import Pair
from .records import is_table
from .sides import listed, read_side, warn_of_questions
from .sources import Reading, is_path, read_rows
from .splitting import choose_share
from .tables import Table


class Pairs(Sequence[Pair]):
    """A sequence of `Pair`. An item may hold more answers than its pair shows: `positives` and `negatives` list all.

    An example whose prompt has no answer of the other class belongs to no item, and is only in those two lists.
    So is a prompt alone, whose answer is "".
    """

    _items: list[Item]
    _lone: tuple[list[Answered], list[Answered]]

    def __init__(self, pairs: Iterable[Pair] = ()) -> None:
        values = pairs if isinstance(pairs, Pairs) else listed(pairs, "pairs")
        if is_table(values):
            values = read_pairs(values, Reading())
        if isinstance(values, Pairs):
            self._items, self._lone = values._items, values._lone
        else:
            self._items = [as_item(pair, f"pairs[{index}]") for index, pair in enumerate(values)]
            self._lone = ([], [])

    @classmethod
    def from_items(
        cls, items: Iterable[Item], positives: Iterable[Answered] = (), negatives: Iterable[Answered] = ()
    ) -> "Pairs":
        """From pieces that are already checked: items, and examples that belong to no item."""
        pairs = cls.__new__(cls)
        pairs._items, pairs._lone = list(items), (list(positives), list(negatives))
        return pairs

    @classmethod
    def unpaired(cls, positives: Iterable[Any], negatives: Iterable[Any]) -> "Pairs":
        """From two lists of the assistant's answers: texts, (prompt, answer), or conversations that end in one.

        A bare text is read as the answer to an empty turn. Questions and other users' turns go to `from_prompts`.
        A table gives its one column, or its prompts with their answers.
        """
        given = listed(positives, "positives"), listed(negatives, "negatives")
        pairs = match(read_side(given[0], "positives", False), read_side(given[1], "negatives", False))
        warn_of_questions(
            (values if isinstance(values, list) else [] for values in given),
            'If they are users\' turns, use Pairs.from_prompts; if not, give each as ("", text)',
        )
        return pairs

    @classmethod
    def from_prompts(cls, positives: Iterable[Any], negatives: Iterable[Any]) -> "Pairs":
        """From two sets of users' turns, as texts, conversations or a table. The examples are `(prompt, "")`.

        The model reads each up to where its answer would begin, so the token read is the prompt's last.
        """
        return match(read_side(positives, "positives", True), read_side(negatives, "negatives", True))

    @classmethod
    def from_personas(
        cls,
        model: Any,
        tokenizer: Any,
        positive_system: str,
        negative_system: str,
        questions: Iterable[Any],
        *,
        max_new_tokens: int = 64,
        template_arguments: Mapping[str, Any] | None = None,
        progress: bool | None = None,
    ) -> "Pairs":
        """From the unsteered model's greedy answers to each question under two system prompts.

        A pair's prompt is the question without either system prompt, so the pairs can be scored and split like any
        others. Questions that get an empty answer, or the same one twice, are dropped and counted in one warning.

        Args:
            model, tokenizer: A causal language model from Transformers, and its tokenizer.
            positive_system, negative_system: The two personas. "" is the model with no system prompt.
            questions: Users' turns, as for `from_prompts`. One that is repeated is asked once.
            max_new_tokens: Where an answer is cut, if its turn has not ended.
            template_arguments: As for `estimate`.
            progress: Whether to show a progress bar. By default one appears on a terminal after two seconds.
        """
        from .personas import persona_pairs  # it needs torch, which the rest of this package does without

        systems, length = (positive_system, negative_system), _integer(max_new_tokens, "max_new_tokens")
        return cls(persona_pairs(model, tokenizer, systems, questions, length, template_arguments, progress))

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
        key_of = _split_keys([*self.positives, *self.negatives, *(item.pair[:2] for item in self._items)])
        items = [(key_of[_example_key(item.pair[:2])], item) for item in self._items if not item.dealt]
        dealt = Pairs.from_items((item for item in self._items if item.dealt), *self._lone)
        sides = [[(key_of[_example_key(one)], one) for one in side] for side in (dealt.positives, dealt.negatives)]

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

        def some[T](values: list[T]) -> list[T]:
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


def match(
    positives: Iterable[Answered], negatives: Iterable[Answered], categories: Mapping[str, str] | None = None
) -> Pairs:
    """Makes one item of the answers that share a prompt. Texts with no prompt are dealt out by position."""
    groups: dict[tuple[str, bool], tuple[list[Answered], list[Answered]]] = {}
    for at, examples in enumerate((positives, negatives)):
        for example in examples:
            groups.setdefault((prompt_key(example[0]), bool(example[1])), ([], []))[at].append(example)
    items = []
    lone: tuple[list[Answered], list[Answered]] = ([], [])
    for (key, is_answered), (good, bad) in groups.items():
        if not (good and bad and is_answered):
            lone[0].extend(good)
            lone[1].extend(bad)
            continue
        category = (categories or {}).get(key) if key else None
        hands = 1 if key else min(len(good), len(bad))
        for hand in range(hands):
            yes, no = (tuple(answer for _, answer in examples[hand::hands]) for examples in (good, bad))
            items.append(Item(Pair(good[hand][0], yes[0], no[0]), yes, no, category, dealt=not key))
    return Pairs.from_items(items, *lone)


def _split_keys(examples: Iterable[Answered]) -> dict[str, str]:
    """For each example's key, the key that it is split by: one question is one, under any system message."""
    questions: dict[str, str] = {}
    for prompt, answer in examples:
        asked = prompt if isinstance(prompt, str) else [each for each in prompt if each["role"] != "system"]
        questions[_example_key((prompt, answer))] = _example_key((asked or prompt, answer))
    first = {question: key for key, question in sorted(questions.items(), reverse=True)}
    # With a single question, the system messages are all that there is to split by.
    return {key: first[question] if len(first) > 1 else key for key, question in questions.items()}


def _example_key(example: Answered) -> str:
    return prompt_key(example[0]) or example[1].strip()


def _integer(value: Any, name: str) -> int:
    if not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def read_pairs(source: Any, reading: Reading) -> Pairs:
    """From a file or table that holds both classes."""
    table = Table(str(source) if is_path(source) else "the table", reading)
    table.read_two_classes(read_rows(source, reading, table.name))
    return checked_for_questions(Pairs.from_items(table.items) + match(*table.unpaired, table.categories), reading)


def checked_for_questions(pairs: Pairs, reading: Reading) -> Pairs:
    if reading.names.prompt is None and not all(pair.prompt for pair in pairs):
        sides = ([not prompt and answer for prompt, answer in side] for side in (pairs.positives, pairs.negatives))
        warn_of_questions(sides, 'If they are users\' turns, load them with prompts_only=True; if not, with prompt=""')
    return pairs

"""A training's length, and what each step reads. All of it follows from the seed, so a resumed run needs none of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...counts import checked_count
from ...data import Pair, Pairs
from ...data.items import Answered
from ...data.prompts import Example, Prompter
from ...models.decoder import Model, context_of, find_decoder
from ...runtime.identity import digest
from ..examples import encode

_EPOCHS = 2.25
_STEPS = (72, 768)  # the fewest and the most, by default
_PAIRS_A_STEP = (4, 16)
_STEPS_A_ROUND = 36  # at least; each round ends in a validation
_MOST_ROUNDS = 12
_SUPPRESSING = 3  # one step in this many trains the negative strength
_ECHO = 6  # tokens


class Choice(NamedTuple):
    preferred: Example
    other: Example
    echo: list[int]  # the tokens that would follow the preferred answer if it began again; there may be none


class Batch(NamedTuple):
    pairs: list[Choice]
    unrelated: list[int]  # places among the examples for drift
    sign: float  # the strength


class Plan:
    def __init__(self, model: Model, prompter: Prompter, pairs: Pairs, max_steps: int | None, seed: int) -> None:
        self._model, self._prompter, self._pairs = model, prompter, pairs
        self.seed = seed
        self._size = int(np.clip(len(pairs) // 64, *_PAIRS_A_STEP))
        usual = int(np.clip(math.ceil(_EPOCHS * len(pairs) / self._size), *_STEPS))
        self.steps = usual if max_steps is None else checked_count("max_steps", max_steps, 1)
        self.round = min(self.steps, max(_STEPS_A_ROUND, math.ceil(usual / _MOST_ROUNDS)))

    def validates_after(self, steps: int) -> bool:
        return steps % self.round == 0 or steps == self.steps

    def batch(self, step: int, unrelated: int) -> Batch:
        """``unrelated`` counts the examples for drift. An item with several answers gives others each time."""
        generator = np.random.default_rng([self.seed, 0, step])
        sign, pairs = -1 if step % _SUPPRESSING == _SUPPRESSING // 2 else 1, []
        for index in self._dealt(1, step, self._size, len(self._pairs)):
            answers = (side[generator.integers(len(side))] for side in self._pairs.answers(index)[::sign])
            pairs.append(Pair(self._pairs[index].prompt, *answers))
        examples = encoded(self._model, self._prompter, [(p.prompt, answer) for p in pairs for answer in p[1:]])
        places = self._dealt(2, step, self._size * 3 // 4, unrelated)
        echoes = self._echoes(pairs, examples[0::2])
        return Batch(list(map(Choice, examples[0::2], examples[1::2], echoes)), places, sign)

    def _echoes(self, pairs: Sequence[Pair], preferred: Sequence[Example]) -> list[list[int]]:
        answers = [f"{pair.positive} {pair.positive}" for pair in pairs]
        twice = self._prompter.examples([pair.prompt for pair in pairs], answers)
        context = context_of(find_decoder(self._model).config)
        return [long.tokens[len(own.tokens) : context][:_ECHO] for long, own in zip(twice, preferred, strict=True)]

    def _dealt(self, stream: int, step: int, size: int, count: int) -> list[int]:
        """A step's ``size`` indices below ``count``, which are shuffled anew for each epoch."""
        places = [divmod(place, count) for place in range(step * size, (step + 1) * size)]
        orders = {e: np.random.default_rng([self.seed, stream, e]).permutation(count) for e in {e for e, _ in places}}
        return [int(orders[epoch][place]) for epoch, place in places]


def encoded(model: Model, prompter: Prompter, texts: Sequence[Answered]) -> list[Example]:
    """As ``encode``, without a sequence's first token in its answer, since nothing predicts that."""
    examples = encode(model, prompter, texts)
    for text, example in zip(texts, examples, strict=True):
        if len(example.tokens) < 2:
            raise ValueError(f"the example {text!r:.80} is only one token, so it has no probability to learn from")
    return [Example(tokens, max(start, 1)) for tokens, start in examples]


def tokens_digest(model: Model, prompter: Prompter, pairs: Pairs) -> str:
    """A hash of the examples as the model reads them. It raises for a bad one, before any long work."""
    texts = [*pairs.positives, *pairs.negatives]
    return digest([digest(encoded(model, prompter, texts[at : at + 1024])) for at in range(0, len(texts), 1024)])

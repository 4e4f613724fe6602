"""Pairs as the token sequences that a model reads."""

from collections.abc import Iterable
from typing import Any

from ..data import Pair
from ..data.prompts import Example, Prompter


def encode_pairs(model: Any, tokenizer: Any, pairs: Iterable[Pair], role: str) -> list[Example]:
    """Each pair's positive example, then its negative one. ``role`` names the pairs in an error."""
    pairs = list(pairs)
    if not pairs:
        raise ValueError(f"there are no {role} pairs")
    for index, pair in enumerate(pairs):
        if not isinstance(pair, Pair):
            raise TypeError(f"{role} pair {index} is a {type(pair).__name__}, not a Pair(prompt, positive, negative)")
        for side, answer in (("positive", pair.positive), ("negative", pair.negative)):
            if not isinstance(answer, str) or not answer.strip():
                raise ValueError(f"the {side} answer of {role} pair {index} must be text that is not blank: {answer!r}")
    prompts = [pair.prompt for pair in pairs for _ in range(2)]
    examples = Prompter(tokenizer).examples(prompts, [answer for pair in pairs for answer in pair[1:3]])
    context, vocabulary = model.config.max_position_embeddings, model.config.vocab_size
    for index, example in enumerate(examples):
        if len(example.tokens) > context:
            raise ValueError(
                f"{role} pair {index // 2} has {len(example.tokens):,} tokens, "
                f"beyond the model's context of {context:,}"
            )
        if max(example.tokens) >= vocabulary:
            raise ValueError(
                f"{role} pair {index // 2} has the token {max(example.tokens)}, but the model has only {vocabulary}: "
                "is this its tokenizer?"
            )
    return examples

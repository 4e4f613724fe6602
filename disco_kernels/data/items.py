"""What a collection of pairs is made of, and the checks on each piece that comes in."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .pairs import Pair, Prompt

Answered = tuple[Prompt, str]


class Item(NamedTuple):
    """A pair, with all the answers to its prompt."""

    pair: Pair
    positives: tuple[str, ...]
    negatives: tuple[str, ...]
    category: str | None = None
    dealt: bool = False  # unrelated texts that were put together by position, which a split may part again


def prompt_key(prompt: Prompt) -> str:
    """Equal for prompts that ask the same thing, whether as text or as one user message. Empty for no prompt."""
    if isinstance(prompt, str):
        return prompt.strip()
    if len(prompt) == 1 and prompt[0]["role"] == "user":
        return prompt[0]["content"].strip()
    return json.dumps([[message["role"], message["content"].strip()] for message in prompt])


def as_item(value: Any, where: str) -> Item:
    if not isinstance(value, list | tuple) or len(value) != 3:
        raise TypeError(f"{where}: expected Pair(prompt, positive, negative), not {value!r:.80}")
    positive, negative = as_answer(value[1], where, "positive answer"), as_answer(value[2], where, "negative answer")
    return Item(Pair(as_prompt(value[0], where), positive, negative), (positive,), (negative,))


def as_answered(value: Any, where: str) -> Answered:
    """Reads a text, a (prompt, answer), or a conversation that ends in the assistant's answer."""
    if isinstance(value, str):
        return "", as_answer(value, where, "text")
    if _is_conversation(value):
        *before, last = value
        if last["role"] != "assistant":
            raise ValueError(f"{where}: the conversation must end with the assistant, not with {last['role']!r}")
        return [dict(message) for message in before] or "", as_answer(last["content"], where, "answer")
    if isinstance(value, list | tuple) and len(value) == 2 and not isinstance(value[0], Mapping):
        return as_prompt(value[0], where), as_answer(value[1], where, "answer")
    raise TypeError(
        f"{where}: expected a text, a (prompt, answer), or messages with a role and text content, not {value!r:.80}"
    )


def as_prompt(value: Any, where: str) -> Prompt:
    if isinstance(value, str):
        return value
    if not _is_conversation(value):
        raise TypeError(f"{where}: a prompt is text or messages with a role and text content, not {value!r:.80}")
    return [dict(message) for message in value]


def as_answer(value: Any, where: str, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{where}: the {name} must be text, not {value!r:.80}")
    if not value.strip():
        raise ValueError(f"{where}: the {name} is empty")
    return value


def _is_conversation(value: Any) -> bool:
    return (
        isinstance(value, Sequence)
        and len(value) > 0
        and all(
            isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
            for message in value
        )
    )

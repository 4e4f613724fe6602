"""One example of a concept."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Message = Mapping[str, str]
Prompt = str | Sequence[Message]


class Pair(NamedTuple):
    """A prompt, as text or as chat messages, with an answer that shows the concept and one that does not."""

    prompt: Prompt
    positive: str
    negative: str


def is_conversation(value: Any) -> bool:
    return (
        isinstance(value, Sequence)
        and len(value) > 0
        and all(
            isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
            for message in value
        )
    )


def as_messages(prompt: Prompt) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not is_conversation(prompt):
        raise TypeError(f"a prompt is text or a list of messages with a role and text content, not {prompt!r:.200}")
    return [dict(message) for message in prompt]

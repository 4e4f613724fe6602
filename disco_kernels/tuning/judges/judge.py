"""What grading asks of a judge."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable


@runtime_checkable
class Judge(Protocol):
    """A language model that replies to prompts."""

    name: str  # written to files, so it is the same on every run and holds no secret

    def complete(self, prompts: Sequence[str]) -> list[str]:
        """One reply a prompt, in order, at temperature 0. A reply may be empty."""


def check_prompts(prompts: Sequence[str]) -> None:
    if isinstance(prompts, str) or not all(isinstance(prompt, str) for prompt in prompts):
        raise TypeError(f"a judge takes a list of texts, not {prompts!r:.200}")


def check_at_least(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}")

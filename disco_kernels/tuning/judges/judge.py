"""What grading asks of a judge."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

MAX_TOKENS = 1024  # room to reason; a judge that replies with the grade alone uses a few
CUT_OFF = "the reply was cut off; raise max_tokens (--judge-max-tokens)"


@runtime_checkable
class Judge(Protocol):
    """A language model that replies to prompts. It may have ``settings``: see ``settings_of``."""

    name: str  # written to files, so it is the same on every run and holds no secret

    def complete(self, prompts: Sequence[str]) -> list[str]:
        """One reply a prompt, in order, at temperature 0. It is empty where there is no finished reply."""


def settings_of(judge: Judge) -> dict[str, Any]:
    """All that decides a judge's grades, as JSON values: its name, and its ``settings`` mapping if it has one."""
    settings = getattr(judge, "settings", None)
    return {"name": judge.name, **(settings if isinstance(settings, Mapping) else {})}


class Reply(NamedTuple):
    text: str = ""
    problem: str | None = None  # why there is no text
    model: str | None = None  # as a server names the one that replied


def texts_of(judge: Judge, prompts: Sequence[str], replies: Mapping[str, Reply]) -> list[str]:
    """The result of ``complete``, with a warning for each reason that a prompt has no reply."""
    ordered = [replies[prompt] for prompt in prompts]
    for problem, count in Counter(reply.problem for reply in ordered if reply.problem).most_common(3):
        message = f"{count:,} of {len(prompts):,} prompts get no grade from the judge {judge.name}: {problem}"
        warnings.warn(message, stacklevel=3)
    return [reply.text for reply in ordered]


def check_prompts(prompts: Sequence[str]) -> None:
    if isinstance(prompts, str) or not all(isinstance(prompt, str) for prompt in prompts):
        raise TypeError(f"a judge takes a list of texts, not {prompts!r:.200}")


def check_at_least(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}")

"""Renders a tokenizer's Jinja chat template, with the user's arguments and a date that stands still."""

import datetime
import json
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from jinja2 import Environment, TemplateError

from .pairs import Message

# Any fixed day would do. This is the one that Llama 3.1's template prints.
DEFAULT_ARGUMENTS: dict[str, Any] = {"enable_thinking": False, "today": "2024-07-26"}
# With these, apply_chat_template would render something other than the messages that it is given.
_RESERVED = ("messages", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize")


def checked_arguments(
    given: Mapping[str, Any] | None, recorded: Mapping[str, Any] = DEFAULT_ARGUMENTS
) -> dict[str, Any]:
    """The given arguments, with the recorded ones and the defaults filled in, as a file would give them back."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"template_arguments must map names to values, not {given!r:.80}")
    try:
        arguments: dict[str, Any] = json.loads(
            json.dumps({**DEFAULT_ARGUMENTS, **recorded, **(given or {})}, allow_nan=False)
        )
    except (TypeError, ValueError) as error:
        raise TypeError(f"template_arguments are recorded, so they must be JSON values: {error}") from None
    if not isinstance(arguments["enable_thinking"], bool | None):
        raise ValueError(f"enable_thinking must be true or false, not {arguments['enable_thinking']!r}")
    try:
        datetime.datetime.fromisoformat(arguments["today"])
    except (TypeError, ValueError):
        raise ValueError(f"today must be a date such as '2025-01-31', not {arguments['today']!r}") from None
    return arguments


def own_arguments(arguments: Mapping[str, Any], read: Container[str]) -> dict[str, Any]:
    """The arguments that are set and that the template reads. Any other but a default is an error."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in given:
        if name in _RESERVED:
            raise ValueError(f"{name!r} cannot be a template argument")
        if name not in read and name not in DEFAULT_ARGUMENTS:
            raise ValueError(f"the tokenizer has no chat template that reads the argument {name!r}")
    return {name: value for name, value in given.items() if name in read}


class Template:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        source = tokenizer.get_chat_template(tools=arguments.get("tools"))
        try:
            words = {(kind, text) for _, kind, text in Environment().lex(source)}
        except TemplateError as error:
            raise ValueError(f"the tokenizer's chat template is not valid Jinja: {error}") from error
        if ("name", "strftime_now") in words:
            source = (
                _stopped_clock(sorted(text for kind, text in words if kind == "string"), arguments["today"]) + source
            )
        self._tokenizer, self._source = tokenizer, source
        self._arguments = own_arguments(arguments, {text for kind, text in words if kind == "name"})

    def render(self, messages: Sequence[Message], generation_prompt: bool, **changes: Any) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=generation_prompt,
                **{name: value for name, value in (self._arguments | changes).items() if value is not None},
            )
        except TemplateError as error:
            raise ValueError(f"the tokenizer's chat template refused the messages: {error}") from error
        return str(text)


def _stopped_clock(literals: Sequence[str], today: str) -> str:
    """A macro that hides Transformers' ``strftime_now``, since a template cannot be handed a function."""
    day = datetime.datetime.fromisoformat(today)
    dates = ", ".join(f"{text}: {day.strftime(text)}" for text in literals if re.search(r"%-?[A-Za-z]", text))
    return "{% macro strftime_now(format) %}{{ {" + dates + "}[format] }}{% endmacro %}\n"

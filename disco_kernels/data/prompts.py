"""Turns prompts and answers into tokens: the chat template, the generation prompt, then the answer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from .pairs import Prompt

_MARK = "DISCOMARK"


class Example(NamedTuple):
    tokens: list[int]
    answer_start: int


class Prompter:
    """A tokenizer's way of laying out a conversation."""

    def __init__(self, tokenizer: Any, chat: bool = True) -> None:
        self._tokenizer = tokenizer
        self._has_template = chat and bool(getattr(tokenizer, "chat_template", None))
        self._bos = tokenizer.bos_token_id
        self._adds_bos = self._bos is not None and tokenizer(_MARK)["input_ids"][:1] == [self._bos]
        self._openers: tuple[str, ...] = ()
        if self._has_template:
            before = self._render([{"role": "user", "content": _MARK}]).partition(_MARK)[0]
            self._openers = _openers(before, tokenizer)
            self._adds_bos = False  # the template writes the BOS, if this model takes one
            self._template_bos = self._bos is not None and before.startswith(tokenizer.bos_token)
            self._has_system_role = self._keeps_system_message()

    def text(self, prompt: Prompt) -> str:
        """The prompt up to where the answer begins."""
        if isinstance(prompt, str):
            if not self._has_template:
                return prompt
            if prompt.startswith(self._openers):  # already templated
                lacks_bos = self._template_bos and not prompt.startswith(self._tokenizer.bos_token)
                return self._tokenizer.bos_token + prompt if lacks_bos else prompt
            prompt = [{"role": "user", "content": prompt}]
        messages = _as_messages(prompt)
        if not self._has_template:
            return "\n\n".join(message["content"] for message in messages)
        return self._render(messages if self._has_system_role else _merge_system(messages))

    def prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        return self._encode([self.text(prompt) for prompt in prompts])

    def examples(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Example]:
        """Each prompt followed by its answer, with no end-of-turn marker."""
        texts = [self.text(prompt) for prompt in prompts]
        joined = [text + self._gap(text, answer) + answer for text, answer in zip(texts, answers, strict=True)]
        examples = []
        # Encoded together, because a tokenizer may split the answer differently on its own.
        for prompt, whole in zip(self._encode(texts), self._encode(joined), strict=True):
            shared = next((i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
            examples.append(Example(whole, min(shared, len(whole) - 1)))
        return examples

    def _gap(self, text: str, answer: str) -> str:
        return " " if not self._has_template and text[-1:].strip() and answer[:1].strip() else ""

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded: list[list[int]] = self._tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        return [[self._bos, *ids] if self._adds_bos and ids[:1] != [self._bos] else ids for ids in encoded]

    def _render(self, messages: Sequence[Mapping[str, str]]) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except TemplateError as error:
            raise ValueError(f"the tokenizer's chat template refused the messages: {error}") from error

    def _keeps_system_message(self) -> bool:
        try:
            return _MARK in self._render([{"role": "system", "content": _MARK}, {"role": "user", "content": "."}])
        except ValueError:
            return False


def _openers(before: str, tokenizer: Any) -> tuple[str, ...]:
    """The ways that templated text can begin: with the BOS, or with the control token that follows it."""
    bos = tokenizer.bos_token or ""
    controls = [str(token) for token in tokenizer.added_tokens_decoder.values() if str(token).strip()]
    found = [token for token in controls if before.startswith(token) or before.removeprefix(bos).startswith(token)]
    return (*found, before) if before.strip() else tuple(found)


def _as_messages(prompt: Any) -> list[dict[str, str]]:
    valid = isinstance(prompt, Sequence) and len(prompt) > 0
    if not valid or not all(
        isinstance(m, Mapping) and "role" in m and isinstance(m.get("content"), str) for m in prompt
    ):
        raise TypeError(f"a prompt is text or a list of messages with a role and text content, not {prompt!r:.200}")
    return [dict(message) for message in prompt]


def _merge_system(messages: list[dict[str, str]]) -> list[dict[str, str]]:
    system = [message["content"] for message in messages if message["role"] == "system"]
    rest = [message for message in messages if message["role"] != "system"]
    first_user = next((message for message in rest if message["role"] == "user"), None)
    if system and first_user is None:
        return [{"role": "user", "content": "\n\n".join(system)}, *rest]
    if first_user is not None:
        first_user["content"] = "\n\n".join([*system, first_user["content"]])
    return rest

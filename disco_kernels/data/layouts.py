"""The ways that tokenizers lay a conversation out: as plain text, by a chat template, or by Mistral's own code."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .pairs import Message, Prompt, as_messages
from .templates import Template, own_arguments

Tokens = list[list[int]]

# A template's habits are found by rendering these and looking at what it writes around them.
_SYSTEM, _QUESTION, _ANSWER = "DISCOSYSTEM", "DISCOQUESTION", "DISCOANSWER"
_ASKED = [{"role": "user", "content": _QUESTION}]
_INSTRUCTED = [{"role": "system", "content": _SYSTEM}, *_ASKED]


def is_mistral_common(tokenizer: Any) -> bool:
    return any(kind.__name__ == "MistralCommonBackend" for kind in type(tokenizer).__mro__)


def control_tokens(tokenizer: Any) -> dict[str, int]:
    """The texts that the tokenizer turns into control tokens. Some, such as ``<think>``, are not marked special."""
    added = {} if is_mistral_common(tokenizer) else tokenizer.added_tokens_decoder
    return {str(token): at for at, token in added.items() if token.special or str(token).startswith(("<", "["))}


def _answering(messages: Sequence[Message], answer: str) -> list[Message]:
    return [*messages, {"role": "assistant", "content": answer}]


class PlainLayout:
    """Lays turns out as paragraphs, with no template. Subclasses write other text, and encode it the same way."""

    turn_end: int | None = None

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, bos = tokenizer, tokenizer.bos_token_id
        self._bos = [bos] if tokenizer(_QUESTION)["input_ids"][:1] == [bos] else []

    def prompts(self, prompts: Sequence[Prompt]) -> Tokens:
        """Each prompt's tokens, up to where a generated answer begins."""
        return self._encode([self._prompt(prompt) for prompt in prompts])

    def examples(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> tuple[Tokens, Tokens]:
        """The tokens up to each answer, and up to its end. A tokenizer may split an answer differently on its own."""
        texts = [self._example(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
        return self._encode([before for before, _ in texts]), self._encode([whole for _, whole in texts])

    def untemplated(self, prompt: Prompt) -> Prompt:
        return prompt

    def _prompt(self, prompt: Prompt) -> str:
        return "\n\n".join(message["content"] for message in as_messages(prompt))

    def _example(self, prompt: Prompt, answer: str) -> tuple[str, str]:
        before = self._prompt(prompt)
        return before, before + (" " if before[-1:].strip() and answer[:1].strip() else "") + answer

    def _encode(self, texts: list[str]) -> Tokens:
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        return [ids if ids[:1] == self._bos else self._bos + ids for ids in encoded]


class TemplateLayout(PlainLayout):
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        super().__init__(tokenizer)
        self._template = Template(tokenizer, arguments)
        opening, found, generation_prompt = self._template.render(_ASKED, True).partition(_QUESTION)
        if not found:
            raise ValueError("the tokenizer's chat template does not write the text of a user's message")
        bos, controls = tokenizer.bos_token or "", control_tokens(tokenizer)
        self._bos = [tokenizer.bos_token_id] if bos and opening.startswith(bos) else []
        self._opening = opening.removeprefix(bos)

        instructed = self._try(_INSTRUCTED, True)
        answered = self._try(_answering(_ASKED, _ANSWER), False).partition(_QUESTION)[2]
        self._has_system_role, self._writes_answers = _SYSTEM in instructed, _ANSWER in answered
        lead, _, closing = answered.partition(_ANSWER)
        # Mistral's templates drop the system message once the assistant has answered.
        loses_system = self._has_system_role and _SYSTEM not in self._try(_answering(_INSTRUCTED, _ANSWER), False)
        self._writes_whole = self._writes_answers and not loses_system

        # Templated text is known by how it begins, or by a generation prompt at its end.
        system_opening = instructed.partition(_SYSTEM)[0] if self._has_system_role else ""
        openings = [text.removeprefix(bos).lstrip() for text in (opening, system_opening)]
        first_tokens = [token for token in controls if any(text.startswith(token) for text in openings)]
        self._openers = tuple(filter(str.strip, [bos if self._bos else "", *openings, *first_tokens]))
        self._generation_prompts = tuple(
            filter(str.strip, [self._ending(True, enable_thinking=on) for on in (True, False, None)])
        )
        self._endings = sorted({*self._generation_prompts, self._ending(False)}, key=len, reverse=True)
        self._generation_prompt = generation_prompt
        if not _asks_for_thinking(arguments):
            self._generation_prompt = _past_thinking(generation_prompt, lead if self._writes_answers else "")

        if not closing.strip():  # GLM's turn lasts until the next one opens
            closing = self._try([*_answering(_ASKED, _ANSWER), *_ASKED], True).partition(_ANSWER)[2]
        marks = [token for token in controls if closing.lstrip().startswith(token)]
        self.turn_end = controls[max(marks, key=len)] if marks else None

    def untemplated(self, prompt: Prompt) -> Prompt:
        if isinstance(prompt, str) and not self._is_templated(prompt):
            return prompt
        return self._unanswered(prompt)[0].removeprefix(self._tokenizer.bos_token or "").removeprefix(self._opening)

    def _try(self, messages: Sequence[Message], generation_prompt: bool, **changes: Any) -> str:
        with contextlib.suppress(ValueError):
            return self._template.render(messages, generation_prompt, **changes)
        return ""

    def _ending(self, generation_prompt: bool, **changes: Any) -> str:
        return self._try(_ASKED, generation_prompt, **changes).partition(_QUESTION)[2]

    def _is_templated(self, prompt: Prompt) -> bool:
        return isinstance(prompt, str) and (
            prompt.lstrip().startswith(self._openers) or prompt.endswith(self._generation_prompts)
        )

    def _messages(self, prompt: Prompt) -> list[Message]:
        messages = as_messages(prompt)
        for content in (message["content"] for message in messages):
            if content.startswith(self._openers) and any(ending in content for ending in self._generation_prompts):
                raise _already_templated("put in a message or after a primer", content)
        messages = messages if self._has_system_role else _merge_system(messages)
        for at, message in enumerate(messages):  # templates pass over a role that they do not expect, in silence
            if message["role"] not in ("user", "assistant") and (at or message["role"] != "system"):
                marked = [*messages[:at], {**message, "content": _SYSTEM}, *messages[at + 1 :]]
                if _SYSTEM not in self._template.render(marked, True):
                    raise ValueError(f"the tokenizer's chat template leaves out the message {message!r:.80}")
        return messages

    def _templated(self, text: str) -> str:
        if any(f"{ending}\n\n(A) " in text for ending in self._generation_prompts):
            raise _already_templated("given lettered options", text)
        return text.lstrip() if self._bos and text.lstrip().startswith(self._tokenizer.bos_token) else text

    def _unanswered(self, prompt: Prompt) -> tuple[str, bool]:
        """The text up to the end of the last message. False if it ends in another way, as when an answer is begun."""
        if self._is_templated(prompt):
            text = self._templated(str(prompt))
        else:
            text = self._template.render(self._messages(prompt), True)
        ending = next((ending for ending in self._endings if ending.strip() and text.endswith(ending)), "")
        return text.removesuffix(ending), bool(ending)

    def _prompt(self, prompt: Prompt) -> str:
        text, is_open = self._unanswered(prompt)
        return text + self._generation_prompt if is_open else text

    def _example(self, prompt: Prompt, answer: str) -> tuple[str, str]:
        if self._writes_whole and not self._is_templated(prompt):
            return self._cut_after(self._messages(prompt), answer)
        text, is_open = self._unanswered(prompt)
        if not (is_open and self._writes_answers):
            return (before := self._prompt(prompt)), before + answer
        before, whole = (text + part.partition(_QUESTION)[2] for part in self._cut_after(_ASKED, answer))
        return before, whole

    def _cut_after(self, messages: Sequence[Message], answer: str) -> tuple[str, str]:
        # The answer itself cannot be searched for: a template may trim or rewrite it.
        before, found, closing = self._template.render(_answering(messages, _ANSWER), False).rpartition(_ANSWER)
        whole = self._template.render(_answering(messages, answer), False)
        if not found or not whole.endswith(closing) or before.startswith(whole.removesuffix(closing)):
            raise ValueError(f"the tokenizer's chat template does not write {answer!r:.80} as an answer")
        return before, whole.removesuffix(closing)


def _already_templated(action: str, text: str) -> ValueError:
    return ValueError(f"templated text cannot be {action}; give the plain prompt or its messages, not {text!r:.80}")


def _asks_for_thinking(arguments: Mapping[str, Any]) -> bool:
    """Whether the arguments turn thinking on, by any name, such as ``thinking`` or ``reasoning_effort``."""
    switches = [value for name, value in arguments.items() if re.search("think|reason", name)]
    return arguments["enable_thinking"] is None or any(switches)


def _past_thinking(generation_prompt: str, lead: str) -> str:
    """The generation prompt with thinking closed. ``lead`` is what the template writes before a given answer."""
    if lead.startswith(generation_prompt) and lead.removeprefix(generation_prompt).strip():
        return lead.rstrip(" ")  # a space is part of the answer's first token
    if generation_prompt.rstrip().endswith("<think>"):
        return generation_prompt.rstrip() + "\n\n</think>\n\n"
    return generation_prompt


def _merge_system(messages: list[Message]) -> list[Message]:
    system = [message["content"] for message in messages if message["role"] == "system"]
    rest = [message for message in messages if message["role"] != "system"]
    for at, message in enumerate(rest):
        if message["role"] == "user":
            return [*rest[:at], {**message, "content": "\n\n".join([*system, message["content"]])}, *rest[at + 1 :]]
    return [{"role": "user", "content": "\n\n".join(system)}, *rest] if system else rest


class MistralLayout:
    """Mistral's own tokenizer has no template, and goes from messages straight to tokens."""

    turn_end = None  # the EOS ends a turn

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, own_arguments(arguments, ["tools", "reasoning_effort"])

    def prompts(self, prompts: Sequence[Prompt]) -> Tokens:
        return [self._encode(self._messages(prompt), add_generation_prompt=True) for prompt in prompts]

    def examples(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> tuple[Tokens, Tokens]:
        chats = map(_answering, map(self._messages, prompts), answers)
        return self.prompts(prompts), [self._encode(chat, continue_final_message=True) for chat in chats]

    def untemplated(self, prompt: Prompt) -> Prompt:
        return prompt

    def _messages(self, prompt: Prompt) -> list[Message]:
        messages = as_messages(prompt)
        for message in messages:
            if re.match(r"\s*(<s>)?[\s▁]*\[(INST|SYSTEM_PROMPT|AVAILABLE_TOOLS)\]", message["content"]):
                raise _already_templated("read by Mistral's own tokenizer", message["content"])
        return messages

    def _encode(self, messages: Sequence[Message], **options: bool) -> list[int]:
        from mistral_common.exceptions import MistralCommonException

        try:
            return list(self._tokenizer.apply_chat_template(messages, return_dict=False, **options, **self._arguments))
        except MistralCommonException as error:
            raise ValueError(f"Mistral's tokenizer refused the messages: {error}") from error

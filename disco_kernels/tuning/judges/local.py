"""A judge that runs in this process."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...data.layouts import control_tokens
from ...data.prompts import Prompter
from ...models.decoder import Model, context_of
from ...models.eval_mode import in_eval_mode
from ...patch.steer import unsteered
from ...progress import progress_bar
from ...runtime.generation import continuations, generate
from ...runtime.identity import digest, model_digest
from .judge import CUT_OFF, MAX_TOKENS, Reply, check_at_least, check_prompts, texts_of

# Each overrides what a checkpoint's generation config may say.
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "return_dict_in_generate": False,
}


class LocalJudge:
    """Grades with a Transformers model, unsteered even inside a ``steer`` block on the same model.

    Args:
        model: Any causal language model.
        tokenizer: Its tokenizer.
        batch_size: The most prompts that run at once.
        max_tokens: The longest reply, reasoning included. One that is cut off has no grade.
        template_arguments: For the chat template. Thinking is off unless they turn it on.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Any,
        *,
        batch_size: int = 16,
        max_tokens: int = MAX_TOKENS,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        if not hasattr(model, "generate"):
            raise TypeError(f"a local judge needs a causal language model, not {type(model).__name__}")
        check_at_least(1, batch_size=batch_size, max_tokens=max_tokens)
        self.name = f"local:{model.config.name_or_path or model.config.model_type}"
        self._model, self._tokenizer = model, tokenizer
        self._prompter = Prompter(tokenizer, template_arguments=template_arguments)
        self._batch_size, self._max_tokens = batch_size, max_tokens
        self._control_start = _control_start(tokenizer)

    def __repr__(self) -> str:
        return f"LocalJudge({self.name!r})"

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the grades, read from the model as it is now. That costs about one forward pass."""
        generation = json.loads(self._model.generation_config.to_json_string(ignore_metadata=True))
        return {
            "model": model_digest(self._model),
            "tokenizer": digest([self._tokenizer.get_vocab(), self._encode("How a prompt is laid out")]),
            "template_arguments": self._prompter.arguments,
            "generation": generation | _GREEDY | {"transformers_version": None, "max_new_tokens": self._max_tokens},
        }

    def complete(self, prompts: Sequence[str]) -> list[str]:
        """The greedy reply to each prompt. It is empty where it was cut off, by ``max_tokens`` or by the context."""
        check_prompts(prompts)
        if not prompts:
            return []
        rows = {prompt: self._encode(prompt) for prompt in dict.fromkeys(prompts)}
        context = context_of(self._model.config.get_text_config())
        room = {prompt: min(self._max_tokens, context - len(row)) for prompt, row in rows.items()}
        too_long = Reply(problem=f"the prompt and its reply do not fit the {context:,} tokens of context")
        replies = {prompt: too_long if room[prompt] < self._max_tokens else Reply(problem=CUT_OFF) for prompt in rows}
        waiting = sorted((prompt for prompt in rows if room[prompt] > 0), key=lambda prompt: -len(rows[prompt]))
        with (
            _unsteered(self._model) as run,
            in_eval_mode(self._model),
            progress_bar("Judging", "prompt", None, total=len(waiting)) as bar,
        ):
            while waiting:
                # The longest row limits its batch. Those that it cut short run again, with more room.
                batch, waiting = waiting[: self._batch_size], waiting[self._batch_size :]
                limit, again = room[batch[0]], []
                for prompt, made in zip(batch, self._run(run, [rows[p] for p in batch], limit), strict=True):
                    if len(made) < limit:
                        replies[prompt] = Reply(self._prompter.answer(made))
                    elif room[prompt] > limit:
                        again.append(prompt)
                waiting = again + waiting
                bar.update(len(batch) - len(again))
        return texts_of(self, prompts, replies)

    def _encode(self, prompt: str) -> list[int]:
        # A space after its first character turns a control token into text.
        content = self._control_start.sub(r"\g<0> ", prompt)
        return self._prompter.prompts([[{"role": "user", "content": content}]])[0]

    def _run(self, run: Callable[..., Any], rows: list[list[int]], limit: int) -> list[list[int]]:
        return continuations(self._model, rows, limit, run, eos_token_id=self._prompter.ends(self._model), **_GREEDY)


@contextlib.contextmanager
def _unsteered(model: Model) -> Iterator[Callable[..., Any]]:
    """The model's fastest ``generate``, with any steering set aside."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(unsteered(model))
        except ValueError:  # a model that cannot be patched cannot be steered either
            run = model.generate
        else:
            run = functools.partial(generate, model, progress=False)
        yield run


def _control_start(tokenizer: Any) -> re.Pattern[str]:
    """Matches the first character of a control token."""
    controls = map(re.escape, control_tokens(tokenizer))
    return re.compile(f"(?={'|'.join(controls) or '(?!)'}).")

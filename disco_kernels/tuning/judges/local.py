"""A judge that runs in this process."""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...data.prompts import Prompter
from ...models.patching import in_eval_mode
from ...models.steer import unsteered
from ...progress import progress_bar
from ...runtime.generation import generate
from ..bench import continuations
from .judge import check_at_least, check_prompts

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
        max_tokens: The longest reply.
    """

    def __init__(self, model: Any, tokenizer: Any, *, batch_size: int = 16, max_tokens: int = 32) -> None:
        if not hasattr(model, "generate"):
            raise TypeError(f"a local judge needs a causal language model, not {type(model).__name__}")
        check_at_least(1, batch_size=batch_size, max_tokens=max_tokens)
        self.name = f"local:{model.config.name_or_path or model.config.model_type}"
        self._model, self._tokenizer, self._prompter = model, tokenizer, Prompter(tokenizer)
        self._batch_size, self._max_tokens = batch_size, max_tokens
        self._control_start = _control_start(tokenizer)
        ends = model.generation_config.eos_token_id
        self._ends = sorted({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None})

    def __repr__(self) -> str:
        return f"LocalJudge({self.name!r})"

    def complete(self, prompts: Sequence[str]) -> list[str]:
        """The greedy reply to each prompt. It is empty for a prompt that does not fit the model's context."""
        check_prompts(prompts)
        if not prompts:
            return []
        rows = {prompt: self._encode(prompt) for prompt in dict.fromkeys(prompts)}
        waiting = sorted(self._fitting(rows), key=lambda prompt: -len(rows[prompt]))  # less padding
        replies: dict[str, str] = {}
        with (
            _unsteered(self._model) as run,
            in_eval_mode(self._model),
            progress_bar("Judging", "prompt", None, total=len(waiting)) as bar,
        ):
            for start in range(0, len(waiting), self._batch_size):
                batch = waiting[start : start + self._batch_size]
                replies.update(zip(batch, self._reply(run, [rows[prompt] for prompt in batch]), strict=True))
                bar.update(len(batch))
        return [replies.get(prompt, "") for prompt in prompts]

    def _encode(self, prompt: str) -> list[int]:
        # A space after its first character turns a control token into text.
        content = self._control_start.sub(r"\g<0> ", prompt)
        return self._prompter.prompts([[{"role": "user", "content": content}]])[0]

    def _fitting(self, rows: dict[str, list[int]]) -> list[str]:
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        fitting = [prompt for prompt, row in rows.items() if not context or len(row) + self._max_tokens <= context]
        if len(fitting) < len(rows):
            warnings.warn(
                f"{len(rows) - len(fitting):,} of {len(rows):,} prompts do not fit the {context:,} tokens of context "
                f"of the judge {self.name}, and get no grade",
                stacklevel=3,
            )
        return fitting

    def _reply(self, run: Callable[..., Any], rows: list[list[int]]) -> list[str]:
        made = continuations(self._model, rows, self._max_tokens, run, eos_token_id=self._ends or None, **_GREEDY)
        return [self._tokenizer.decode(row, skip_special_tokens=True) for row in made]


@contextlib.contextmanager
def _unsteered(model: Any) -> Iterator[Callable[..., Any]]:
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
    """Matches the first character of a control token. Some, such as ``<tool_call>``, are not marked special."""
    added = tokenizer.added_tokens_decoder.values()
    controls = [re.escape(str(token)) for token in added if token.special or str(token).startswith(("<", "["))]
    return re.compile(f"(?={'|'.join(controls) or '(?!)'}).")

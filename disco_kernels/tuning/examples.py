"""Prompts and answers as the token sequences that a model reads."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ..data import Pair, Pairs
from ..data.pairs import Prompt
from ..data.prompts import Example, Prompter
from ..models.sharding import local


def as_pairs(pairs: Iterable[Pair], role: str, paired: bool = False) -> Pairs:
    """``role`` names the pairs in an error."""
    try:
        checked = Pairs(pairs)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in the {role} pairs: {error}") from error
    if not checked.positives or not checked.negatives:
        raise ValueError(f"there are no {role} pairs")
    if paired and not len(checked):
        raise ValueError(f"scoring needs {role} prompts that have both a positive and a negative answer")
    return checked


def encode(model: Any, tokenizer: Any, texts: Sequence[tuple[Prompt, str]]) -> list[Example]:
    """Each prompt followed by its answer."""
    examples = Prompter(tokenizer).examples([prompt for prompt, _ in texts], [answer for _, answer in texts])
    config = model.config.get_text_config()
    context, vocabulary = config.max_position_embeddings, config.vocab_size
    for text, example in zip(texts, examples, strict=True):
        if len(example.tokens) > context:
            raise ValueError(
                f"the example {text!r:.80} has {len(example.tokens):,} tokens, "
                f"beyond the model's context of {context:,}"
            )
        if max(example.tokens) >= vocabulary:
            raise ValueError(
                f"the example {text!r:.80} has the token {max(example.tokens)}, but the model has only {vocabulary}: "
                "is this its tokenizer?"
            )
    return examples


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=dict).encode()).hexdigest()[:16]


def tensors_digest(tensors: Iterable[Tensor]) -> str:
    return hashlib.sha256(b"".join(t.detach().float().cpu().numpy().tobytes() for t in tensors)).hexdigest()[:16]


def model_digest(model: Any) -> str:
    weights = (local(weight.detach()) for weight in model.parameters() if not weight.is_meta)
    return tensors_digest(weight.flatten()[:: weight.numel() // 64 + 1] for weight in weights)


def pairs_digest(*sets: Pairs) -> str:
    return digest([[list(pairs), pairs.positives, pairs.negatives] for pairs in sets])


def tokenizer_digest(tokenizer: Any) -> str:
    return digest([tokenizer.name_or_path, tokenizer.chat_template])


def mark(prompt: Prompt, answer: str) -> str:
    """Recognises an example's question later, without keeping its text."""
    return digest(prompt or answer)


def marks(*sets: Pairs) -> set[str]:
    return {mark(*example) for pairs in sets for example in (*pairs.positives, *pairs.negatives)}

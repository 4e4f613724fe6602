"""Reads ``model.generate``'s arguments by letting Transformers prepare them, and says what cannot be accelerated."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import Tensor
from transformers.generation import GenerationMode

# They look at one step's scores only, so rows may be at different steps.
_STATELESS = (
    hf.TemperatureLogitsWarper, hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper, hf.TypicalLogitsWarper,
    hf.EpsilonLogitsWarper, hf.EtaLogitsWarper, hf.SuppressTokensLogitsProcessor, hf.InfNanRemoveLogitsProcessor,
    hf.LogitNormalization,
)  # fmt: skip
_PROMPT_ARGUMENTS = {
    "inputs",
    "input_ids",
    "attention_mask",
    "generation_config",
    "logits_processor",
    "stopping_criteria",
}

# From some rows, the tokens of all rows, how many each of those rows has made, and their scores.
Processor = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class NotAccelerated(Exception):
    """The reason why a call goes to ``model.generate``."""


@dataclass(frozen=True)
class Request:
    input_ids: Tensor  # [rows, width], padded on the left and already repeated for return sequences
    lengths: list[int]
    repeats: int
    max_new_tokens: int
    sample: bool
    eos: Tensor | None
    pad: int
    processors: list[Processor]


def read_request(model: Any, arguments: dict[str, Any]) -> Request:
    options = vars(model.generation_config)
    for name, value in arguments.items():
        if value is not None and name not in _PROMPT_ARGUMENTS and name not in options:
            raise NotAccelerated(f"it has the argument {name}")
    if arguments.get("cache_implementation") == "paged":
        raise NotAccelerated("it asks for a paged cache")
    request: Request = model.generate(**arguments | {"custom_generate": _as_request})
    return request


def _as_request(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **inputs: Any
) -> Request:
    """Transformers calls this in place of its decoding loop."""
    config, width = generation_config, input_ids.shape[1]
    if (mode := config.get_generation_mode()) not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        raise NotAccelerated(f"it asks for {mode.value}")
    if config.return_dict_in_generate:
        raise NotAccelerated("it asks for more than the tokens")
    if config.cache_implementation not in (None, "dynamic", "static", "hybrid", "sliding_window"):
        raise NotAccelerated(f"it asks for the {config.cache_implementation} cache")
    if config.max_length > model.config.max_position_embeddings:
        raise NotAccelerated("it may run past the model's context")
    if input_ids.numel() == 0:
        raise NotAccelerated("it has no tokens")
    mask = inputs.get("attention_mask")
    real = torch.ones(input_ids.shape, dtype=torch.bool) if mask is None else mask.cpu().bool()
    if real.shape != input_ids.shape or not real[:, -1].all() or (real[:, :-1] & ~real[:, 1:]).any():
        raise NotAccelerated("its padding is not all on the left")
    vocabulary = model.get_input_embeddings().weight.shape[0]
    if not 0 <= input_ids.min() <= input_ids.max() < vocabulary:
        raise ValueError(f"the prompts hold token ids outside the model's vocabulary of {vocabulary:,}")

    max_length, eos = config.max_length, []
    for criterion in stopping_criteria:
        if type(criterion) is hf.MaxLengthCriteria:
            max_length = criterion.max_length
        elif type(criterion) is hf.EosTokenCriteria and config._pad_token_tensor is not None:
            eos.append(criterion.eos_token_id.flatten().to(model.device))
        else:
            raise NotAccelerated(f"it stops by {type(criterion).__name__}")
    if not width < max_length <= config.max_length:
        raise NotAccelerated("its length limits disagree")
    return Request(
        input_ids,
        real.sum(1).tolist(),
        config.num_return_sequences or 1,
        max_length - width,
        bool(config.do_sample),
        torch.cat(eos) if eos else None,
        int(config._pad_token_tensor) if eos else 0,
        [_adapt(processor, input_ids, model) for processor in logits_processor],
    )


def _adapt(processor: Any, input_ids: Tensor, model: Any) -> Processor:
    kind, width = type(processor), input_ids.shape[1]
    if kind in _STATELESS:
        return lambda rows, tokens, made, scores: processor(None, scores)
    if kind is hf.RepetitionPenaltyLogitsProcessor:
        skipped = processor.prompt_ignore_length  # newer releases skip each row's padding
        if not isinstance(skipped, Tensor):
            skipped = torch.full((len(input_ids),), skipped or 0)
        if skipped.shape == input_ids.shape[:1] and 0 <= skipped.min() <= skipped.max() < width:
            skipped, penalise = skipped.to(model.device), kind(processor.penalty)
            return lambda rows, tokens, made, scores: penalise(_from(tokens[rows], skipped[rows]), scores)
    if kind is hf.MinLengthLogitsProcessor:
        least = processor.min_length - width
    elif kind is hf.MinNewTokensLengthLogitsProcessor:
        least = processor.min_new_tokens + processor.prompt_length_to_skip - width
    else:
        raise NotAccelerated(f"it uses {kind.__name__}")
    is_eos = torch.isin(torch.arange(model.config.vocab_size), processor.eos_token_id.cpu()).to(model.device)
    return lambda rows, tokens, made, scores: scores.masked_fill(is_eos & (made < least)[:, None], -torch.inf)


def _from(tokens: Tensor, first: Tensor) -> Tensor:
    """Tokens before ``first`` become repeats of that one, which a repetition penalty counts once."""
    return tokens.gather(1, torch.maximum(torch.arange(tokens.shape[1], device=tokens.device), first[:, None]))

"""Transformers' usual logits processors, made to take any rows at any steps and never to wait for the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from ..models.decoder import Model
from .memory import upload

# They look at one step's scores only.
_STATELESS = (
    hf.TemperatureLogitsWarper, hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper, hf.TypicalLogitsWarper,
    hf.EpsilonLogitsWarper, hf.EtaLogitsWarper, hf.SuppressTokensLogitsProcessor, hf.InfNanRemoveLogitsProcessor,
    hf.LogitNormalization,
)  # fmt: skip

# From some rows, the tokens of all rows, how many each of those rows has made, and their scores, to overwrite.
RowProcessor = Callable[[Tensor, Tensor, np.ndarray, Tensor], Tensor]


def by_row(processors: Any, input_ids: Tensor, model: Model) -> list[RowProcessor] | None:
    """The processors, adapted to take any rows. None if one of them has to see the whole batch at every step."""
    adapted = []
    for processor in processors:
        if (each := _adapt(processor, input_ids, model)) is None:
            return None
        adapted.append(each)
    return adapted


def _adapt(processor: Any, input_ids: Tensor, model: Model) -> RowProcessor | None:
    kind, width = type(processor), input_ids.shape[1]
    if kind in _STATELESS:
        return lambda rows, tokens, made, scores: processor(None, scores)
    if kind is hf.RepetitionPenaltyLogitsProcessor:
        return _repetition_penalty(processor, input_ids, model.device)
    if kind is hf.MinLengthLogitsProcessor:
        return _min_new_tokens(processor.min_length - width, processor.eos_token_id, model)
    if kind is hf.MinNewTokensLengthLogitsProcessor:
        least = processor.min_new_tokens + processor.prompt_length_to_skip - width
        return _min_new_tokens(least, processor.eos_token_id, model)
    return None


def _repetition_penalty(processor: Any, input_ids: Tensor, device: torch.device) -> RowProcessor | None:
    skipped = processor.prompt_ignore_length  # newer releases skip each row's padding
    if not isinstance(skipped, Tensor):
        skipped = torch.full((len(input_ids),), skipped or 0)
    if skipped.shape != input_ids.shape[:1] or not 0 <= skipped.min() <= skipped.max() < input_ids.shape[1]:
        return None
    skipped, penalise = skipped.to(device), type(processor)(processor.penalty)
    return lambda rows, tokens, made, scores: penalise(_from(tokens[rows], skipped[rows]), scores)


def _from(tokens: Tensor, first: Tensor) -> Tensor:
    """Tokens before ``first`` become repeats of that one, which a repetition penalty counts once."""
    return tokens.gather(1, torch.maximum(torch.arange(tokens.shape[1], device=tokens.device), first[:, None]))


def _min_new_tokens(least: int, eos_token_id: Tensor, model: Model) -> RowProcessor:
    eos = upload([t for t in eos_token_id.flatten().tolist() if 0 <= t < model.config.vocab_size], model.device)

    def forbid_eos(rows: Tensor, tokens: Tensor, made: np.ndarray, scores: Tensor) -> Tensor:
        early = made < least
        if (count := np.count_nonzero(early)) == len(early):
            scores.index_fill_(1, eos, -torch.inf)
        elif count:
            scores[:, eos] = scores[:, eos].masked_fill(upload(early[:, None], eos.device, torch.bool), -torch.inf)
        return scores

    return forbid_eos

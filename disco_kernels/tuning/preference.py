"""A score that needs no judge: which of a pair's answers the model finds more likely."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..data import Pair
from ..runtime.scoring import answer_log_probabilities
from .examples import encode_pairs


def preference_margins(model: Any, tokenizer: Any, pairs: Iterable[Pair]) -> Tensor:
    """For each pair, the positive answer's mean log-probability a token minus the negative answer's."""
    examples = encode_pairs(model, tokenizer, pairs, "scored")
    # Nothing predicts a sequence's first token.
    scores = answer_log_probabilities(model, [e.tokens for e in examples], [max(e.answer_start, 1) for e in examples])
    means = torch.stack([score.mean() for score in scores])
    return means[0::2] - means[1::2]

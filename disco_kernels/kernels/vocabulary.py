"""The arguments and results of the ops that walk a vocabulary."""

from typing import NamedTuple

import torch
from torch import Tensor

MAX_TOP_K = 32  # in the Triton kernel, which keeps each row's list in registers


class LMHead(NamedTuple):
    """The logits of a state ``x`` are ``power * softcap(scale * (weight @ x + bias))``."""

    weight: Tensor  # [vocabulary, hidden]
    softcap: float = 0.0  # 0 is none
    scale: Tensor | None = None  # float32 [vocabulary]
    power: float = 1.0
    bias: Tensor | None = None  # float32 [vocabulary]; only the reference takes one


class Summary(NamedTuple):
    """The top tokens and the statistics of each row's distribution, in nats."""

    top_logits: Tensor  # [rows, top_k], the largest first
    top_tokens: Tensor
    log_sum_exp: Tensor
    entropy: Tensor
    cross_entropy: Tensor  # against the row's target, if there is one


class Parts(NamedTuple):
    """Partial sums for a ``Summary``, over stretches of the vocabulary: ``[rows, stretches]``. ``z`` is a logit."""

    peak: Tensor
    total: Tensor  # the sum of exp(z - peak)
    moment: Tensor  # the sum of exp(z - peak) * (z - peak)
    overlap: Tensor  # the sum of target * z
    top_logits: Tensor  # [rows, candidates]
    top_tokens: Tensor

    def merged(self, top_k: int) -> Summary:
        peak = self.peak.amax(1, keepdim=True)
        gap = self.peak - peak
        factor = gap.exp()
        total = (self.total * factor).sum(1)
        log_total = total.log()
        entropy = log_total - ((self.moment + self.total * gap) * factor).sum(1) / total
        cross_entropy = peak[:, 0] - self.overlap.sum(1) + log_total
        top_logits, places = self.top_logits.topk(top_k)
        top_tokens = self.top_tokens.gather(1, places).to(torch.int64)
        return Summary(top_logits, top_tokens, peak[:, 0] + log_total, entropy, cross_entropy)

"""The ways to run attention. Arguments here are already valid."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.attention import Layout, Scoring
from ..kernels.reference import attention as reference
from .library import register


def attend(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, layout: Layout) -> Tensor:
    if torch.compiler.is_compiling():  # as one op, its loop over chunks is not unrolled for each length
        return _op(q, k, v, *scoring, *layout)
    return reference.attend(q, k, v, scoring, layout)


def _definition(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Tensor:
    return reference.attend(q, k, v, Scoring(*arguments[:4]), Layout(*arguments[4:])).contiguous()


_op = register(
    "attention(Tensor q, Tensor k, Tensor v, float scale, float softcap, int left, int right, "
    "Tensor? key_count, Tensor? first_key, Tensor? key_mask) -> Tensor",
    _definition,
    lambda q, *_: q.new_empty(q.shape),
    _definition,
)

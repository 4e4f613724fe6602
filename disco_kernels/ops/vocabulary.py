"""What a distribution over a vocabulary is like, and a loss on it, without holding its logits."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..kernels.reference import vocabulary as reference
from ..kernels.vocabulary import LMHead, Summary
from .choice import route
from .layer import kernels, linear

BACKENDS = ("auto", "triton", "numba", "torch")


def _product(backend: str) -> reference.Product:
    return functools.partial(linear, backend=backend)


def logits(x: Tensor, head: LMHead, backend: str = "auto") -> Tensor:
    """The logits ``[rows, vocabulary]``, in float32 or wider, with gradients."""
    return reference.logits(x, head, product=_product(backend))


@torch.no_grad()
def summarise(
    x: Tensor, head: LMHead, top_k: int = 0, target: Tensor | None = None, backend: str = "auto", entropy: bool = True
) -> Summary:
    """Summarises ``x [rows, hidden]``, comparing row ``r`` with float32 probabilities ``target[r % len(target)]``."""
    if (chosen := route("summary", backend, x, top_k=top_k)) == "torch" or head.bias is not None:
        return reference.summarise(x, head, top_k, target, entropy, _product(backend))
    summary: Summary = kernels(chosen, "vocabulary").summarise(x, head, top_k, target)
    return summary


@torch.no_grad()
def distribution(x: Tensor, head: LMHead) -> tuple[Tensor, Tensor]:
    """The probabilities ``[rows, vocabulary]``, for use as a target, and each row's entropy."""
    z = logits(x, head)
    entropies = []
    for rows in z.split(max(1, 2**22 // z.shape[1])):  # in place and in pieces, so that there is no second copy
        log_probabilities = rows.log_softmax(-1)
        entropies.append(-log_probabilities.mul_(torch.exp(log_probabilities, out=rows)).sum(1))
    return z, torch.cat(entropies)


@torch.no_grad()
def log_probabilities(x: Tensor, head: LMHead, rows: Tensor, tokens: Tensor, backend: str = "auto") -> Tensor:
    """The log-probability of each ``tokens[i]`` after the state ``x[rows[i]]``."""
    if backend != "triton" and x.is_cpu and len(x) * len(head.weight) <= 2**22:  # too few to repay the tiles
        return logits(x, head, backend).log_softmax(-1)[rows, tokens]
    products = [
        (x[some].float() * head.weight[their]).sum(1)
        for some, their in zip(rows.split(2048), tokens.split(2048), strict=True)
    ]
    log_sum_exp = summarise(x, head, backend=backend, entropy=False).log_sum_exp
    return (reference.finish(torch.cat(products), head, tokens) - log_sum_exp[rows]).clamp_(max=0)


def rows_at_once(head: LMHead, budget: int) -> int:
    """How many rows have ``budget`` logits between them."""
    return whole_tiles(budget // len(head.weight))


def whole_tiles(rows: int) -> int:
    """Rounds down to the kernel's tiles, since a few rows more cost a whole tile. Less than one tile is kept."""
    return rows // 128 * 128 or max(1, rows)


class _CrossEntropy(torch.autograd.Function):
    """Cross-entropy that computes its gradient in the forward pass, so that the logits need not be kept."""

    @staticmethod
    def forward(context: Any, x: Tensor, head: LMHead, target: Tensor, backend: str) -> Tensor:
        run = functools.partial(reference.cross_entropy_and_gradient, product=_product(backend), bias=head.bias)
        if (chosen := route("loss", backend, x)) != "torch" and head.bias is None:
            run = kernels(chosen, "vocabulary").cross_entropy_and_gradient
        size = rows_at_once(head, 2**27)
        pieces = [run(a, head.weight, head.softcap, b) for a, b in zip(x.split(size), target.split(size), strict=True)]
        losses, gradient = map(torch.cat, zip(*pieces, strict=True))
        context.save_for_backward(gradient)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return context.saved_tensors[0] * upstream[:, None], None, None, None


def kl_loss(x: Tensor, head: LMHead, target: Tensor, target_entropy: Tensor, backend: str = "auto") -> Tensor:
    """Each row's KL divergence of ``target`` from an unscaled head's distribution, with a gradient for ``x``."""
    assert head.scale is None and head.power == 1
    losses: Tensor = _CrossEntropy.apply(x, head, target, backend)
    return losses - target_entropy

"""The definition of the vocabulary ops, and their path on a CPU."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..vocabulary import LMHead, Parts, Summary

Product = Callable[[Tensor, Tensor], Tensor]  # as F.linear

_ROWS = 1024
_BLOCK = 64
GAIN = 1024.0  # on 16-bit gradients of logits: float16 would flush a rare token's to zero


def logits(x: Tensor, head: LMHead, tokens: slice = slice(None), product: Product = F.linear) -> Tensor:
    """``[rows, tokens]``, in float32 or wider. It has gradients."""
    weight = head.weight[tokens]
    if x.is_cuda and x.dtype.itemsize == 2 and not x.requires_grad:
        products = torch.mm(x, weight.T, out_dtype=torch.float32)
    else:
        products = _widened(product(x, weight))
    return finish(products, head, tokens)


def finish(products: Tensor, head: LMHead, tokens: slice | Tensor = slice(None)) -> Tensor:
    """Turns products with those tokens' vectors into logits, in place where gradients allow."""
    if head.bias is not None:
        products = products.add_(head.bias[tokens])
    if head.scale is not None:
        products = products.mul_(head.scale[tokens])
    if not head.softcap:
        return products if head.power == 1 else products.mul_(head.power)
    capped, outer = products.div_(head.softcap).tanh_(), head.softcap * head.power
    return capped * outer if capped.requires_grad else capped.mul_(outer)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _stretches(x: Tensor, head: LMHead) -> Iterator[slice]:
    """On a CPU a tile stays in the cache while it is reduced; elsewhere it is large enough to hide launches."""
    width = max(1, (2**20 // max(len(x), 128) if x.is_cpu else 2**24 // len(x)) // _BLOCK) * _BLOCK
    return (slice(first, first + width) for first in range(0, len(head.weight), width))


def summarise(
    x: Tensor, head: LMHead, top_k: int, target: Tensor | None, with_entropy: bool = True, product: Product = F.linear
) -> Summary:
    """``x`` is ``[rows, hidden]``. Row ``r`` is compared with the probabilities ``target[r % len(target)]``."""
    period = 1 if target is None else len(target)
    pieces = [
        _summarise(rows, head, top_k, target, with_entropy, product)
        for rows in x.split(max(1, _ROWS // period) * period)
    ]
    return Summary(*map(torch.cat, zip(*pieces, strict=True)))


def _summarise(
    x: Tensor, head: LMHead, top_k: int, target: Tensor | None, with_entropy: bool, product: Product
) -> Summary:
    parts, best, best_tokens = [], _widened(x[:, :0]), x.new_empty(len(x), 0, dtype=torch.int64)
    for tokens in _stretches(x, head):
        z = logits(x, head, tokens, product)
        top_logits, top_tokens = _top(z, top_k)
        peak = top_logits[:, :1] if top_k else z.amax(1, keepdim=True)
        overlap = moment = torch.zeros_like(peak)
        if target is not None:
            wanted = target[:, tokens]
            overlap = (z.view(-1, *wanted.shape) * wanted).sum(-1).view(-1, 1)
        z -= peak
        weights = z.exp() if with_entropy else z.exp_()
        if with_entropy:
            moment = z.mul_(weights).sum(1, keepdim=True)
        total = weights.sum(1, keepdim=True)
        parts.append((peak, total, moment, overlap))
        best, best_tokens = torch.cat([best, top_logits], 1), torch.cat([best_tokens, top_tokens + tokens.start], 1)
        if best.shape[1] > max(top_k, 256):
            best, places = best.topk(top_k)
            best_tokens = best_tokens.gather(1, places)
    return Parts._make([*(torch.cat(each, 1) for each in zip(*parts, strict=True)), best, best_tokens]).merged(top_k)


def _top(z: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, width = z.shape
    if not count or width % _BLOCK or width < 2 * count * _BLOCK:
        return z.topk(min(count, width))
    # The best lie in the blocks with the best maxima, and a maximum costs a tenth of a ranking.
    blocks = z.view(rows, -1, _BLOCK)
    best = blocks.amax(2).topk(count).indices
    values, places = blocks[torch.arange(rows, device=z.device)[:, None], best].flatten(1).topk(count)
    return values, best.gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK


def cross_entropy_and_gradient(
    x: Tensor, weight: Tensor, softcap: float, target: Tensor, product: Product = F.linear, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy against the same row of ``target``, and its gradient with respect to ``x``."""
    z = logits(x, LMHead(weight, softcap, bias=bias), product=product)
    slope = None if not softcap else (z / softcap).square_().neg_().add_(1)
    z = torch.log_softmax(z, -1, out=z)
    loss = -torch.cat([(a * b).sum(1) for a, b in zip(z.split(16), target.split(16), strict=True)])
    pull = z.exp_().sub_(target)
    if slope is not None:
        pull *= slope
    return loss, back_project(pull.mul_(GAIN).to(x.dtype) if x.dtype.itemsize == 2 else pull, weight)


def back_project(pull: Tensor, weight: Tensor) -> Tensor:
    gradient = _widened(pull @ weight)
    return gradient.div_(GAIN) if pull.dtype.itemsize == 2 else gradient

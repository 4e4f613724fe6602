"""The Normed Lens of Nagda, Bhandari and Joe: the Logit Lens with unembedding vectors of unit length."""

import math
from typing import Any

import torch
from torch import Tensor

from ..kernels.vocabulary import LMHead
from ..models.decoder import Model, find_causal_lm
from ..models.hooks import ThreadHook
from ..models.unembedding import Unembedding
from .lens import Lens


def unembedding_norms(model: Model, p: float = 2.0) -> Tensor:
    """The p-norm of each token's unembedding vector, float32 ``[vocabulary]``."""
    return _norms(Unembedding(model).head.weight, _checked_p(p)).cpu()


def _checked_p(p: float) -> float:
    if not p >= 1:
        raise ValueError(f"p must be at least 1, or infinity, not {p}")
    return p


def _norms(weight: Tensor, p: float) -> Tensor:
    pieces = []
    for rows in weight.split(4096):  # so that no float32 copy of the whole is made
        if p in (1, 2, math.inf):
            pieces.append(torch.linalg.vector_norm(rows.float(), p, 1))
        else:  # a high power of a small number would vanish
            peak = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-30)
            pieces.append(torch.linalg.vector_norm(rows / peak, p, 1) * peak[:, 0])
    return torch.cat(pieces)


class NormedLens(Lens):
    """Divides each token's logit by the norm of its unembedding vector, before any softcap.

    Args:
        p: Which norm.
        only_above_one: Leave vectors that are shorter than 1 as they are.
        power: Raise the probabilities to this power and normalise again; above 1 it sharpens them.
        **options: As for ``Lens``.
    """

    name = "Normed Lens"

    def __init__(
        self, model: Model, *, p: float = 2.0, only_above_one: bool = False, power: float = 1.0, **options: Any
    ) -> None:
        super().__init__(model, **options)
        if not 0 < power < math.inf:
            raise ValueError(f"power must be positive and finite, not {power}")
        self.p, self.only_above_one, self.power = _checked_p(p), only_above_one, power

    def head(self, own: LMHead) -> LMHead:
        norms = _norms(own.weight, self.p).clamp(min=1.0 if self.only_above_one else 0.0)
        return own._replace(scale=torch.where(norms > 0, 1 / norms, 0.0), power=self.power)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """``model.generate``, choosing each token by this lens's reading of the last layer."""
        unembedding = Unembedding(self.model)
        scale = self.head(unembedding.head).scale
        assert scale is not None

        def rescale(arguments: Any, products: Tensor) -> Tensor:
            return products * scale.to(products.device)

        def sharpen(arguments: Any, output: Any) -> None:
            output.logits.mul_(self.power)

        with (
            unembedding.module.register_forward_hook(ThreadHook(rescale)),
            find_causal_lm(self.model).register_forward_hook(ThreadHook(sharpen)),
        ):
            return self.model.generate(*args, **{"disable_compile": True} | kwargs)

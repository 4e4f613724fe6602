"""How a model turns its residual stream into logits: the final norm, the unembedding and any final softcap."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.vocabulary import Head
from .families import Family, find_decoder, home_of
from .plain import is_plain_linear


def final_softcap(config: Any, family: Family) -> float:
    return float(getattr(config, family.final_softcap) or 0) if family.final_softcap else 0.0


def without_autocast(device: torch.device) -> Any:
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def plain_head(model: Any) -> Head | None:
    """The model's own unembedding, if its logits follow from that weight alone."""
    decoder, family = find_decoder(model)
    module = model.get_output_embeddings()
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.is_meta or not is_plain_linear(module, weight):
        return None
    return None if module.bias is not None else Head(weight.detach(), final_softcap(decoder.config, family))


class Unembedding:
    """Shares the model's weight. A head that is hooked, adapted, quantised, offloaded or sharded is copied densely."""

    def __init__(self, model: Any) -> None:
        self.decoder, family = find_decoder(model)
        self.module = self.module_of(model)
        with without_autocast(home_of(self.decoder)[0]):
            self.head = plain_head(model) or Head(self._probed(), final_softcap(self.decoder.config, family))
        self.device, self.dtype = self.head.weight.device, self.head.weight.dtype

    @staticmethod
    def module_of(model: Any) -> Any:
        if (module := model.get_output_embeddings()) is None:
            raise ValueError(f"this {type(model).__name__} has no unembedding; load it with AutoModelForCausalLM")
        return module

    def normed(self, stream: Tensor) -> Tensor:
        """The model's own final norm, as input to the head."""
        norm: nn.Module = self.decoder.norm
        return norm(stream).to(self.device, self.dtype)

    @torch.no_grad()
    def _probed(self) -> Tensor:
        device, dtype = home_of(self.decoder)
        basis = torch.eye(self.decoder.config.hidden_size, device=device, dtype=dtype)
        probe = torch.arange(len(basis), device=device).sin().to(dtype)
        found = self.module(probe[None, None])[0, 0]
        weight = found.new_empty(len(found), len(basis))
        for rows, columns in zip(basis.split(256), weight.split(256, 1), strict=True):
            columns.copy_(self.module(rows[None])[0].T)
        expected = (weight @ probe.to(weight)).float()
        if not (found - expected).norm() <= 0.05 * expected.norm():
            raise ValueError("the model's lm_head has a bias or a hook that is not linear, which a lens cannot follow")
        return weight

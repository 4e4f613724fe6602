"""What a lens returns. Entry 0 reads the embeddings, and entry ``i`` layer ``i``, counted from 1."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Reading:
    """What a lens read at each layer and token: on the CPU, in nats, with zeros at padding.

    Attributes:
        input_ids, mask: ``[batch, tokens]``; the mask is false for padding.
        top_tokens, top_probabilities: ``[layers + 1, batch, tokens, top_k]``, the most likely first.
        entropy, log_sum_exp: ``[layers + 1, batch, tokens]``.
        kl: The same shape: KL(the model's final distribution || the lens's).
    """

    input_ids: Tensor
    mask: Tensor
    top_tokens: Tensor
    top_probabilities: Tensor
    log_sum_exp: Tensor
    entropy: Tensor
    kl: Tensor

    @property
    def mean_kl(self) -> Tensor:
        """Each entry's mean KL over the real tokens, ``[layers + 1]``."""
        return self.kl[:, self.mask].mean(1)


@dataclass(frozen=True, eq=False)
class Comparison:
    """``divergence`` is KL(steered || unsteered) between a lens's two readings, ``[layers + 1, batch, tokens]``."""

    unsteered: Reading
    steered: Reading
    divergence: Tensor

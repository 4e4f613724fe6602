"""The loss and its gradient: prefer one answer of each pair, and pay for drift on unrelated text."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.prompts import Example
from ...models.decoder import Model, find_decoder, home_of, layers_of
from ...models.hooks import ThreadHook
from ...models.unembedding import Unembedding
from ...ops import vocabulary
from ...runtime.steer import steer_privately
from ...steering import Steering
from ..final_states import (
    answer_length,
    answer_states,
    like_lengths,
    longest_to_share,
    padded_states,
    prefix_tree,
    shared_states,
)
from ..ranks import Team
from .cpu import FrozenOnCpu, product_dtype
from .plan import Batch, Choice

_LIKELIHOOD = 0.1  # the weight of the preferred answer's own loss, or a margin could come from making both unlikely
_REPEATING = 0.25  # the weight of beginning that answer again, or steered answers loop
_UNLIKELY = 3.5  # nats a token; a repeat that is less likely than this costs little
_TOKENS_A_PASS = 768
_LOGITS_AT_ONCE = 2**23
_FLOAT16_GAINS = (1024.0, 32.0, 1.0)  # on the loss, so that small gradients survive; the next is tried on overflow

Target = tuple[Tensor, Tensor]  # probabilities [tokens, vocabulary], and their entropies


class _Unit(NamedTuple):
    """Examples that must be in one pass: a pair's two, or an unrelated one with its unsteered states."""

    examples: Sequence[Example]
    unsteered: Tensor | None = None
    echo: int = 0  # how many of the first example's last tokens repeat its answer


def _tokens(unrelated: Sequence[_Unit]) -> int:
    return sum(answer_length(each.examples[0]) for each in unrelated)


class Objective:
    """It is made and used while the model is patched and unsteered."""

    def __init__(self, model: Model, unrelated: Sequence[Example], team: Team) -> None:
        self._model, self._team, self._decoder = model, team, find_decoder(model)
        self._unembedding, self._longest_to_share = Unembedding(model), longest_to_share(model)
        head, backend = self._unembedding.head, self._decoder.disco_state.backend
        self._head = head._replace(weight=head.weight.to(product_dtype(head.weight)))
        self._backend = backend if backend in vocabulary.BACKENDS else "auto"
        states = answer_states(model, self._unembedding, unrelated).split(list(map(answer_length, unrelated)))
        self.unrelated = [_Unit([example], own) for example, own in zip(unrelated, states, strict=True)]

    def gradients(
        self, offsets: Mapping[str, Tensor], first_layer: int, batch: Batch, penalty: float
    ) -> tuple[dict[str, Tensor], float, float]:
        """The gradient of ``loss + penalty * drift`` from ``first_layer`` on, the pairs' loss, and the drift."""
        leaves = {space: each.detach().requires_grad_() for space, each in offsets.items()}
        unrelated = [self.unrelated[place] for place in batch.unrelated]
        counts = torch.tensor([len(batch.pairs), _tokens(unrelated)], device="cpu")
        own = [*map(self._unit, self._team.share(batch.pairs)), *self._team.share(unrelated)]
        totals = [*(torch.zeros_like(leaf) for leaf in leaves.values()), torch.zeros(2, device="cpu")]

        def fill(gain: float) -> None:
            with self._steered(leaves, batch.sign), self._without_gradients_below(first_layer):
                for units in self._passes(own):
                    loss, drift = parts = self._sums(units).cpu() / counts
                    found = torch.autograd.grad(gain * (loss + penalty * drift), [*leaves.values()], allow_unused=True)
                    for total, each in zip(totals, (*found, gain * parts.detach()), strict=True):
                        total += 0 if each is None else each / gain

        dtype = home_of(self._decoder)[1]
        for gain in _FLOAT16_GAINS if dtype == torch.float16 else (1.0,):
            self._team.add_up(functools.partial(fill, gain), [total.zero_() for total in totals])
            if all(total.isfinite().all() for total in totals):
                return dict(zip(leaves, totals, strict=False)), float(totals[-1][0]), float(totals[-1][1])
        raise ValueError(f"the loss or its gradient is not finite in {dtype}: use a wider dtype, or a lower max_drift")

    @torch.no_grad()
    def drift(self, offsets: Mapping[str, Tensor], examples: int) -> float:
        """A quick measure, on the first few unrelated examples."""
        units = self.unrelated[:examples]
        with self._steered(offsets, 1.0):
            nats = sum(float(self._sums(some)[1]) for some in self._passes(units))
        return nats / _tokens(units)

    def _unit(self, pair: Choice) -> _Unit:
        tokens, start = pair.preferred
        return _Unit([Example(tokens + pair.echo, start), pair.other], echo=len(pair.echo))

    def _steered(self, offsets: Mapping[str, Tensor], strength: float) -> contextlib.AbstractContextManager[None]:
        return steer_privately(self._model, Steering(dict(offsets)).at(**dict.fromkeys(offsets, strength)))

    def _without_gradients_below(self, layer: int) -> Any:
        def cut(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(each.detach() if isinstance(each, Tensor) else each for each in arguments)

        return layers_of(self._decoder)[layer].register_forward_pre_hook(ThreadHook(cut), prepend=True)

    def _shares(self, examples: Sequence[Example]) -> bool:
        """Whether to compute common prefixes once. A mask for many tokens would take too much memory."""
        fits = max(len(each.tokens) for each in examples) <= self._longest_to_share
        return fits and prefix_tree(examples).size <= 2 * _TOKENS_A_PASS

    def _passes(self, units: Sequence[_Unit]) -> Iterator[list[_Unit]]:
        """The units, in groups whose activations are held at once."""
        group: list[_Unit] = []
        for unit in units:
            examples = [example for each in (*group, unit) for example in each.examples]
            size = prefix_tree(examples).size if self._shares(examples) else sum(len(e.tokens) for e in examples)
            if group and size > _TOKENS_A_PASS:
                yield group
                group = []
            group.append(unit)
        if group:
            yield group

    def _states(self, examples: Sequence[Example]) -> list[Tensor]:
        """Each example's final states."""
        model = self._model
        found: dict[int, Tensor] = {}
        if self._shares(examples):
            run, batches = shared_states, [list(range(len(examples)))]
        else:
            run, batches = padded_states, list(like_lengths(model, examples, _TOKENS_A_PASS))
        for batch in batches:
            chosen = [examples[index] for index in batch]
            with FrozenOnCpu() if self._unembedding.device.type == "cpu" else contextlib.nullcontext():
                states = run(model, self._unembedding, chosen)
            found.update(zip(batch, states.split(list(map(answer_length, chosen))), strict=True))
        return [found[index] for index in range(len(examples))]

    def _sums(self, units: Sequence[_Unit]) -> Tensor:
        """The sum of the pairs' losses, and of the unrelated tokens' KL. The pairs come first among the units."""
        pairs = [unit for unit in units if unit.unsteered is None]
        unsteered = [unit.unsteered for unit in units if unit.unsteered is not None]
        states = self._states([example for unit in units for example in unit.examples])
        loss = nats = torch.zeros((), device=self._unembedding.device)
        with torch.autocast(loss.device.type, enabled=False):
            if pairs:
                loss = self._loss(pairs, states[: 2 * len(pairs)])
            if unsteered:
                nats = self._divergences(states[2 * len(pairs) :], torch.cat(unsteered), self._as_unsteered).sum()
        return torch.stack([loss, nats])

    def _loss(self, pairs: Sequence[_Unit], states: Sequence[Tensor]) -> Tensor:
        tokens = [token for pair in pairs for each in pair.examples for token in each.tokens[each.answer_start :]]
        surprises = self._divergences(states, torch.tensor(tokens, device=self._unembedding.device), self._as_certain)
        counts = [(answer_length(p.examples[0]) - p.echo, p.echo, answer_length(p.examples[1])) for p in pairs]
        parts = surprises.split([count for each in counts for count in each])
        preferred, other = (torch.stack([each.mean() for each in parts[first::3]]) for first in (0, 2))
        repeating = sum(F.softplus(_UNLIKELY - echo.mean()) for echo in parts[1::3] if len(echo))
        return (F.softplus(preferred - other) + _LIKELIHOOD * preferred).sum() + _REPEATING * repeating

    def _divergences(self, states: Sequence[Tensor], sources: Tensor, target: Callable[[Tensor], Target]) -> Tensor:
        """Each token's loss against the ``target`` of its source. Only a few tokens' logits exist at a time."""
        head = self._head
        size = min(128, vocabulary.rows_at_once(head, _LOGITS_AT_ONCE * (1 if head.weight.is_cpu else 4)))
        pieces = zip(torch.cat([*states]).to(head.weight.dtype).split(size), sources.detach().split(size), strict=True)
        return torch.cat([vocabulary.kl_loss(x, head, *target(some), self._backend) for x, some in pieces])

    def _as_unsteered(self, states: Tensor) -> Target:
        return vocabulary.distribution(states.to(self._head.weight.dtype), self._head)

    def _as_certain(self, tokens: Tensor) -> Target:
        probabilities = torch.zeros(len(tokens), len(self._head.weight), dtype=torch.float32, device=tokens.device)
        return probabilities.scatter_(1, tokens[:, None], 1.0), probabilities.new_zeros(len(tokens))

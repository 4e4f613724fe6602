"""Answers' log-probabilities and last-token activations, for many sequences."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..models.families import find_decoder
from ..models.patching import borrowed, home_of, in_eval_mode

_TOKENS_AT_ONCE = 4096


def _batches(model: nn.Module, sequences: Sequence[Sequence[int]]) -> Iterator[tuple[list[int], Tensor]]:
    """Sequences of like length, padded on the right, where causal attention never looks."""
    device, _ = home_of(find_decoder(model)[0])
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    while order:
        count = max(1, _TOKENS_AT_ONCE // len(sequences[order[0]]))
        indices, order = order[:count], order[count:]
        rows = [torch.tensor(sequences[index]) for index in indices]
        yield indices, nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)


@torch.no_grad()
def last_token_activations(
    model: nn.Module, sequences: Sequence[Sequence[int]], spaces: Sequence[str]
) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """Yields some sequences' indices with, for each space, float32 ``[sequences, layers, heads, width]``."""
    decoder, _ = find_decoder(model)
    inputs: list[Tensor] = []
    with borrowed(model), in_eval_mode(model):
        for indices, tokens in _batches(model, sequences):
            last = (range(len(indices)), [len(sequences[index]) - 1 for index in indices])
            inputs.clear()
            with contextlib.ExitStack() as hooks:
                for layer in decoder.layers:
                    hook = layer.input_layernorm.register_forward_hook(lambda _, __, y, at=last: inputs.append(y[at]))
                    hooks.enter_context(hook)
                decoder(tokens, use_cache=False)
            found = {}
            for space in spaces:
                attentions = (layer.self_attn for layer in decoder.layers)
                read = [
                    getattr(a, f"{space}_proj")(x).unflatten(-1, (-1, a.head_dim))
                    for a, x in zip(attentions, inputs, strict=True)
                ]
                found[space] = torch.stack([y.to(tokens.device, torch.float32) for y in read], dim=1)
            yield indices, found


@torch.no_grad()
def answer_log_probabilities(model: Any, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> list[Tensor]:
    """For each sequence, the log-probability of each token from its start on."""
    results: dict[int, Tensor] = {}
    with borrowed(model), in_eval_mode(model):
        for indices, tokens in _batches(model, sequences):
            first = min(starts[index] for index in indices)
            logits = model(tokens, use_cache=False, logits_to_keep=tokens.shape[1] - first + 1).logits
            for row, index in enumerate(indices):
                start, stop = starts[index], len(sequences[index])
                answer = logits[row, start - first : stop - first].float()
                results[index] = -nn.functional.cross_entropy(answer, tokens[row, start:stop], reduction="none").cpu()
    return [results[index] for index in range(len(sequences))]

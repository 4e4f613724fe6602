"""What a model hands to its unembedding at an answer's tokens: all that decides the logits, and far smaller."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..compat import uncompiled
from ..data.prompts import Example
from ..models.decoder import Model, attentions_of, find_decoder, home_of
from ..models.eval_mode import in_eval_mode
from ..models.hooks import ThreadHook, activations_in, register
from ..models.unembedding import Unembedding, described_tail
from ..patch import general_reading
from ..patch.steer import active_steering_of
from ..runtime import passes
from ..runtime.memory import tokens_at_once
from ..runtime.packing_checks import feels_padding, packing_obstacle
from ..runtime.prefix_tree import PrefixTree


def answer_length(example: Example) -> int:
    return len(example.tokens) - example.answer_start


@torch.no_grad()
def answer_states(model: Model, unembedding: Unembedding, examples: Sequence[Example]) -> Tensor:
    """``[answer tokens, hidden]``: the state that predicts each one, in a patched model under its steering."""
    if packing_obstacle(model):
        found: dict[int, Tensor] = {}
        for batch in like_lengths(model, examples, tokens_at_once(unembedding.device)):
            chosen = [examples[index] for index in batch]
            states = padded_states(model, unembedding, chosen).split(list(map(answer_length, chosen)))
            found.update(zip(batch, states, strict=True))
        return torch.cat([found[index] for index in range(len(examples))])
    weight, rows = unembedding.head.weight, np.zeros(len(examples), dtype=np.int64)
    packed = weight.new_empty(sum(map(answer_length, examples)), weight.shape[1])
    sequences, firsts = [each.tokens[:-1] for each in examples], [each.answer_start - 1 for each in examples]
    with contextlib.closing(passes.run(model, sequences, firsts, rows, (), active_steering_of(model))) as pieces:
        for piece in pieces:
            packed[torch.from_numpy(piece.wanted)] = piece.outputs[torch.from_numpy(piece.results)]
    return packed.mul_(described_tail(find_decoder(model)).logit_scale)


def like_lengths(model: Model, examples: Sequence[Example], most_tokens: int) -> Iterator[list[int]]:
    """The examples' indices, in batches for ``padded_states`` that have about ``most_tokens`` with their padding."""
    lengths, exact = [len(each.tokens) for each in examples], feels_padding(find_decoder(model))
    order = sorted(range(len(examples)), key=lengths.__getitem__)
    while order:
        longest = lengths[order[-1]]
        shortest = longest if exact else 0.6 * longest
        batch = [index for index in order[-max(1, most_tokens // longest) :] if lengths[index] >= shortest]
        del order[-len(batch) :]
        yield batch


def padded_states(model: Model, unembedding: Unembedding, examples: Sequence[Example]) -> Tensor:
    """As ``answer_states``, with gradients: one call of the model, padded on the right, where no real token looks."""
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(each.tokens[:-1]) for each in examples], batch_first=True)
    firsts = [each.answer_start - 1 for each in examples]
    with passes.steering_padded(model, np.zeros(len(examples), np.int64), firsts, tokens.shape[1]):
        rows = zip(_last_stream(model, tokens), examples, strict=True)
    wanted = [row[each.answer_start - 1 : len(each.tokens) - 1] for row, each in rows]
    return unembedding.normed(torch.cat(wanted)[None])[0]


def prefix_tree(examples: Sequence[Example]) -> PrefixTree:
    """The tokens to run. An example's last one predicts nothing."""
    return PrefixTree([each.tokens[:-1] for each in examples])


def longest_to_share(model: Model) -> int:
    """The most tokens in an example for ``shared_states``, whose mask knows no sliding window. 0 if it cannot run."""
    if packing_obstacle(model):
        return 0
    reaches = (attention.scoring().left for attention in attentions_of(find_decoder(model)))
    return min((reach + 1 for reach in reaches if reach >= 0), default=sys.maxsize)


def shared_states(model: Model, unembedding: Unembedding, examples: Sequence[Example]) -> Tensor:
    """As ``padded_states``, in one row that holds each common prefix once, where a token sees only its ancestors."""
    tree = prefix_tree(examples)
    paths = tree.nodes([0] * len(examples))
    (tokens, positions), sees = np.zeros((2, 1, tree.size), np.int64), np.zeros((tree.size, tree.size), bool)
    for path, example in zip(paths, examples, strict=True):
        tokens[0, path], positions[0, path] = example.tokens[:-1], np.arange(len(path))
        sees[np.ix_(path, path)] = True
    mask = torch.from_numpy(sees).tril_()[None, None]
    stream = _last_stream(
        model, torch.from_numpy(tokens), position_ids=torch.from_numpy(positions), attention_mask=mask
    )
    wanted = np.concatenate([path[each.answer_start - 1 :] for path, each in zip(paths, examples, strict=True)])
    return unembedding.normed(stream[:, torch.from_numpy(wanted)])[0]


def _last_stream(model: Model, tokens: Tensor, **others: Tensor) -> Tensor:
    """The last layer's output, ``[batch, tokens, hidden]``."""
    decoder, streams = find_decoder(model), [torch.empty(0)]
    options: dict[str, Any] = {k: v.to(home_of(decoder)[0]) for k, v in ({"input_ids": tokens} | others).items()}

    def keep(stream: Tensor) -> None:
        streams[0] = stream.flatten(2)[:, -tokens.shape[1] :]  # a prompt-tuned model puts tokens of its own in front

    with in_eval_mode(model), contextlib.ExitStack() as hooks:
        if decoder.disco_state.why_general:
            hooks.enter_context(general_reading.reading(decoder, "residual", len(tokens), lambda _, x: keep(x)))
            hooks.enter_context(general_reading.without_logits(decoder))
        else:
            hooks.enter_context(register(decoder.norm, True, ThreadHook(lambda *call: keep(activations_in(*call)))))
            options["logits_to_keep"] = 1
        uncompiled(model)(**options, use_cache=False)
    return streams.pop()

"""Runs a model over many sequences and hands back what it computed at the tokens that are wanted."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..models.decoder import Model, find_decoder, home_of
from ..models.eval_mode import in_eval_mode
from ..models.stock import unwrapped
from ..patch.activations import ActivationRecorder
from ..patch.active_steering import ActiveSteering, offsets_of
from ..patch.callers import Entry
from ..patch.decoder_hooks import RECORDER
from ..patch.general_reading import recording_with_hooks
from ..patch.missed_rows import warn_of_missed_rows
from ..patch.obstacles import machine_obstacles, warn_once
from ..patch.patching import borrowed, reach
from ..patch.row_plan import RowPlan
from ..patch.scope import Scope
from ..patch.steer import entered
from ..steering.offsets import Offsets
from .lower_layers import LowerLayers
from .memory import tokens_at_once
from .packed_decoder import PackedDecoder
from .packing_checks import feels_padding, packing_obstacle
from .prefix_tree import PrefixTree


class Piece(NamedTuple):
    """Results for some wanted tokens. Equal prefixes share a result, so there may be fewer results than tokens."""

    wanted: np.ndarray  # which tokens, numbered through all the sequences' wanted tokens
    results: np.ndarray  # for each, its result's row; never decreasing
    outputs: Tensor  # for each result, a hidden state or logits
    score: Callable[[Tensor, Tensor, Tensor], Tensor]  # from some outputs, rows of them and tokens: log-probabilities
    activations: dict[str, Tensor]  # float32 [rows, layers, heads, width]


class _Job(NamedTuple):
    sequences: Sequence[Sequence[int]]
    firsts: Sequence[int]
    rows: np.ndarray
    spaces: Sequence[str]


def run(
    model: nn.Module,
    sequences: Sequence[Sequence[int]],
    firsts: Sequence[int],
    rows: np.ndarray,
    spaces: Sequence[str],
    active: ActiveSteering | None,
    most_tokens: int = sys.maxsize,
    lower: LowerLayers | None = None,
) -> Generator[Piece, None, None]:
    """Yields results for each sequence's tokens from ``firsts`` on. ``rows`` says which row of ``active`` each gets.

    A sequence's prompt ends with its token at ``firsts``. The results are those of the steering as it is now, whenever
    and in whichever thread they are read. Where the packed decoder runs, a piece has at most ``most_tokens`` results,
    and ``lower`` spares the layers below the first steered one if no ``spaces`` are read.
    """
    if active is not None and active.scope.start is not None:
        lengths = np.array([len(sequence) for sequence in sequences])
        warn_of_missed_rows(int((lengths <= active.scope.starts_of(rows)).sum()))
    return _under(
        active, offsets_of(active), model, _pieces(model, _Job(sequences, firsts, rows, spaces), most_tokens, lower)
    )


def _plan(active: ActiveSteering | None, rows: np.ndarray, firsts: Sequence[int]) -> RowPlan:
    if active is not None and active.scope.kind == "mask":  # it may go on beyond the prompt
        return RowPlan.of(active, rows, np.array([len(active.scope.mask_of(row)) for row in rows]))
    return RowPlan.of(active, rows, np.array(firsts) + 1)


def _under(
    active: ActiveSteering | None, offsets: Offsets | None, model: nn.Module, pieces: Generator[Piece, None, None]
) -> Generator[Piece, None, None]:
    with borrowed(model) as state, contextlib.closing(pieces):
        reach(model, (), () if offsets is None else offsets.spaces)  # so that steering comes before reading
        while True:
            if offsets_of(active) is not offsets:
                raise RuntimeError("the steering has changed since this call; read its results before live.set")
            with entered(state, Entry(active)), in_eval_mode(model):  # not across a yield, where the caller runs
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece


def _pieces(model: nn.Module, job: _Job, most_tokens: int, lower: LowerLayers | None) -> Generator[Piece, None, None]:
    if job.sequences:
        reach(model, job.spaces)
        decoder, reason = find_decoder(model), packing_obstacle(model)
        warn_once(decoder, [*machine_obstacles(decoder.disco_state.backend, *home_of(decoder)), reason])
        yield from _padded(model, job) if reason else _packed(model, job, most_tokens, lower)


def _packed(model: nn.Module, job: _Job, most_tokens: int, lower: LowerLayers | None) -> Generator[Piece, None, None]:
    (sequences, firsts, rows, spaces), decoder = job, PackedDecoder(model)
    size = min(most_tokens, tokens_at_once(decoder.device))
    plan = _plan(decoder.state.active, rows, firsts)
    tree = PrefixTree(sequences, plan)
    nodes = np.concatenate(tree.nodes(firsts))
    order = np.argsort(nodes, kind="stable")
    nodes = nodes[order]
    first_layer = 0 if lower is None or spaces else plan.first_steered_layer()
    stream_of = lower.inputs_of(decoder, sequences, first_layer) if lower and first_layer else None
    span = slice(first_layer if stream_of else 0, None)
    cache, first_node = decoder.new_cache(tree.capacity(size), 1), 0
    try:
        for chunk in tree.chunks(size):
            low, high = np.searchsorted(nodes, [first_node, first_node + len(chunk.tokens)])
            keep, results = np.unique(nodes[low:high] - first_node, return_inverse=True)
            first_node += len(chunk.tokens)
            recorder = ActivationRecorder(decoder.decoder, spaces)
            batch = chunk.batch(plan, keep, decoder.geometry.heads, cache)
            inputs = decoder.embed(batch)
            inputs = inputs._replace(stream=stream_of(chunk)[None]) if stream_of else inputs
            hidden = decoder.run_layers(inputs, batch, cache, plan.tables, recorder, span)
            if high > low:
                yield Piece(order[low:high], results, hidden, decoder.log_probabilities, recorder.stacked())
    finally:
        cache.clear()  # even if a traceback keeps this frame


def _from_logits(logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(-1)[rows, tokens]


def steering_padded(
    model: Model, rows: np.ndarray, firsts: Sequence[int], width: int
) -> contextlib.AbstractContextManager[Entry]:
    """Gives each row of a right-padded batch its own row's steering, with a prompt that ends at its own ``first``."""
    decoder = find_decoder(model)
    active, device = decoder.disco_state.active, home_of(decoder)[0]
    if active is not None and (active.rows > 1 or active.scope.kind != "all"):
        plan = _plan(active, rows, firsts)
        covered = plan.slots_of(np.arange(len(rows))[:, None], np.arange(width)) >= 0
        scope = Scope("all", plan.starts, device) if plan.covered is None else Scope(covered, 0, device)
        active = active.for_rows(rows.tolist(), scope)
    return entered(decoder.disco_state, Entry(active, prompt_width=torch.tensor(width)))


def _padded(model: Model, job: _Job) -> Generator[Piece, None, None]:
    """Runs the model's own ``forward`` on batches of like lengths, padded on the right, where no real token looks."""
    (sequences, firsts, rows, spaces), decoder = job, find_decoder(model)
    state, (device, _) = decoder.disco_state, home_of(decoder)
    counts = np.array([len(sequence) - first for sequence, first in zip(sequences, firsts, strict=True)])
    bases = np.cumsum(counts) - counts
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
    keeps_some = not state.why_general or "logits_to_keep" in inspect.signature(unwrapped(model).forward).parameters
    while order:
        count = max(1, tokens_at_once(device) // 4 // len(sequences[order[-1]]))  # a quarter, to leave room for logits
        if feels_padding(decoder):
            count = sum(len(sequences[index]) == len(sequences[order[-1]]) for index in order[-count:])
        indices, order = order[-count:], order[:-count]
        tokens = nn.utils.rnn.pad_sequence([torch.as_tensor(sequences[i]) for i in indices], batch_first=True).to(
            device
        )
        at_row = np.repeat(np.arange(len(indices)), counts[indices])
        # Counted from the end, since a prompt-tuned model puts tokens of its own in front.
        at_token = np.concatenate([np.arange(firsts[i], len(sequences[i])) for i in indices]) - tokens.shape[1]
        at = torch.from_numpy(at_row), torch.from_numpy(at_token)
        kept = {"logits_to_keep": 1 if spaces else int(-at_token.min())} if keeps_some else {}
        with steering_padded(model, rows[indices], [firsts[i] for i in indices], tokens.shape[1]):
            if state.why_general:
                with recording_with_hooks(decoder, spaces, len(indices), at) as activations:
                    output = model(input_ids=tokens, use_cache=False, **{} if spaces else kept)
            else:
                with (recorder := ActivationRecorder(decoder, spaces, at)).after_hooks():
                    output = model(tokens, use_cache=False, **kept, **{RECORDER: recorder})
                activations = recorder.stacked()
        wanted = np.concatenate([bases[i] + np.arange(counts[i]) for i in indices])
        found = torch.empty(0) if spaces else output.logits[at].to(device)
        yield Piece(wanted, np.arange(len(wanted)), found, _from_logits, activations)

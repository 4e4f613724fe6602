"""What a steering's heads do, as rows of text under a header."""

from typing import Any

from torch import Tensor

from ..lenses.heads import AttentionShift, ValueTokens
from .tokens import labeller


def _strongest(sizes: Tensor, count: int) -> list[tuple[int, int]]:
    best = sizes.flatten().topk(min(count, int((sizes > 0).sum()))).indices
    return [divmod(index, sizes.shape[1]) for index in best.tolist()]


def value_table(tokenizer: Any, found: ValueTokens, strengths: Tensor, count: int) -> list[list[str]]:
    """The heads with the longest writes at ``strengths [layers, heads]``. Layers count from 1, as in a lens."""
    label, rows = labeller(tokenizer), [["layer", "head", "length", "promotes", "suppresses"]]
    for layer, head in _strongest(lengths := found.lengths * strengths.abs(), count):
        sides = [" ".join(map(label, side[layer, head].tolist())) for side in (found.promoted, found.suppressed)]
        rows.append(
            [str(layer + 1), str(head), f"{lengths[layer, head]:.3g}", *sides[:: int(strengths[layer, head].sign())]]
        )
    return rows


def attention_table(tokenizer: Any, input_ids: list[int], shift: AttentionShift, count: int) -> list[list[str]]:
    """The heads whose attention moves most, with the tokens that gain and lose."""
    label, rows = labeller(tokenizer), [["layer", "head", "moved", "towards", "away from"]]
    for layer, head in _strongest(shift.moved, count):
        change, sides = shift.after[layer, head] - shift.before[layer, head], []
        for sign in (1, -1):
            places = [i for i in (sign * change).argsort(descending=True)[:3].tolist() if sign * change[i] >= 0.005]
            sides.append("  ".join(f"{label(input_ids[i])} {change[i]:+.2f}" for i in places))
        rows.append([str(layer + 1), str(head), f"{shift.moved[layer, head]:.0%}", *sides])
    return rows

"""How well each head separates the two classes: curves and heat maps, as in the paper's figure 2."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..steering import Steering
from ..steering.spaces import HEAD_SPACES, LAYER_SPACES
from .drawing import BLUE, GREEN, INK, ORANGE, PURPLE, SKY, VERMILION, Panel, new_figure, panel
from .words import counted, percent, space_name, unit

CHANCE = 0.5
_LINES = [(BLUE, "-"), (ORANGE, "--"), (GREEN, "-."), (VERMILION, ":"), (PURPLE, "-"), (SKY, "--")]


def accuracy_panels(steering: Steering) -> list[Panel]:
    """The curves, then a heat map for each per-head space, then one for all the per-layer spaces."""
    by_head, by_layer = (
        {space: steering.accuracy[space].detach().numpy() for space in spaces if space in steering.accuracy}
        for spaces in (HEAD_SPACES, LAYER_SPACES)
    )
    # A mask alone steers nothing: its space also needs a strength.
    steered = {space: mask.numpy() & bool(steering.strengths.get(space)) for space, mask in steering.masks.items()}
    panels = [_curves(group) for group in (by_head, by_layer) if group]
    panels += [_head_map(space, accuracy, steered[space]) for space, accuracy in by_head.items()]
    return [*panels, _layer_map(by_layer, steered)] if by_layer else panels


def share_reaching(accuracy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The accuracies at which the curve steps, and the share of heads with at least each."""
    ordered = np.sort(accuracy, axis=None)
    levels = np.unique(np.concatenate([[0.0, 1.0], ordered]))
    return levels, 1 - np.searchsorted(ordered, levels) / ordered.size


def _curves(group: Mapping[str, np.ndarray]) -> Panel:
    noun = unit(next(iter(group)))
    figure = new_figure(2.9, left=0.68, right=0.22, bottom=1.0)
    axes = figure.subplots()
    for (space, accuracy), (colour, dashes) in zip(group.items(), cycle(_LINES)):
        axes.step(*share_reaching(accuracy), where="pre", color=colour, linestyle=dashes, label=space_name(space))
    axes.set(xlim=(CHANCE, 1), ylim=(-0.02, 1.02), xlabel="Accuracy at least", ylabel=f"Share of {noun}s")
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.grid()
    figure.legend(loc="upper center", bbox_to_anchor=(0.55, 0.2), ncols=2, labelspacing=0.25)
    return panel(figure, f"{noun.capitalize()}s reaching each accuracy", "Further right is better.")


def _head_map(space: str, accuracy: np.ndarray, steered: np.ndarray) -> Panel:
    figure = new_figure(2.9, left=0.5, right=0.24, bottom=0.3)
    axes = _heat_map(figure, accuracy, steered)
    axes.set_ylabel("Head")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    layer, head = np.unravel_index(accuracy.argmax(), accuracy.shape)
    note = f"Best: {percent(accuracy.max())} at layer {layer}, head {head}."
    if steered.any():
        note += f" Steered: {steered.sum()} of {counted(steered.size, 'head')}."
    return panel(figure, f"{space_name(space)} space", note)


def _layer_map(group: Mapping[str, np.ndarray], steered: Mapping[str, np.ndarray]) -> Panel:
    accuracy = np.hstack(list(group.values()))
    names = [space_name(space) for space in group]
    figure = new_figure(2.9, left=1.15, right=0.24, bottom=0.3)
    axes = _heat_map(figure, accuracy, np.hstack([steered[space] for space in group]))
    axes.set_yticks(range(len(names)), names, fontsize=8)
    layer, row = np.unravel_index(accuracy.argmax(), accuracy.shape)
    return panel(figure, "Per-layer spaces", f"Best: {percent(accuracy.max())} at layer {layer}, {names[row]}.")


def _heat_map(figure: Figure, accuracy: np.ndarray, steered: np.ndarray) -> Axes:
    layers, rows = accuracy.shape
    axes = figure.subplots()
    image = axes.imshow(accuracy.T, cmap="viridis", vmin=CHANCE, vmax=1, aspect="auto", interpolation="none")
    dot = min(4.0, 120 / layers, 80 / rows)
    axes.plot(*steered.nonzero(), "o", color="white", markeredgecolor=INK, markeredgewidth=dot / 6, markersize=dot)
    axes.set_xlabel("Layer", labelpad=1)
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    figure.colorbar(image, location="bottom", pad=0.19, fraction=0.05, aspect=30, format=PercentFormatter(1, 0))
    return axes

"""The heat map of a lens's readings, and the page of diagnostics."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..lenses.diagnostics import Diagnostics
from . import words
from .drawing import BLUE, GREEN, ORANGE, PURPLE, SKY, VERMILION, Panel, house_style, new_figure, panel
from .grids import AnyReadings, grids_of
from .pages import Page, render
from .tokens import labeller

Tables = Sequence[tuple[str, Sequence[Sequence[str]]]]  # a title, then a header and rows


def lens_page(
    tokenizer: Any, readings: AnyReadings, *, measure: str = "probability", title: str = "Lens", tables: Tables = ()
) -> Page:
    """A heat map of each layer's top token, with the runners-up on hover.

    Args:
        readings: From ``read``, from ``compare``, or several from ``read`` by name.
        measure: What shades a cell: "probability", "entropy" or "kl".
        tables: More tables for the end of the page, each a title and rows of text under a header.
    """
    grids = grids_of(tokenizer, readings, measure)
    height = min(1400, 380 + 22 * len(grids[0].rows))
    return Page(render("lens.html", title=title, grids=grids, tables=tables), height)


def longest_table(tokenizer: Any, found: Diagnostics) -> list[list[str]]:
    label = labeller(tokenizer)
    rows = [[label(t), f"{found.norms[t]:.3f}", f"{int(found.counts[t]):,}"] for t in found.longest().tolist()]
    return [["token", "norm", "times in the texts"], *rows]


def diagnostics_page(tokenizer: Any, found: Diagnostics, *, title: str = "Lens diagnostics") -> Page:
    """Plots of what ``diagnose`` found."""
    without = f"Without the top {words.counted(found.removed, 'component')}"
    with house_style():
        panels = [
            _kl(found),
            _norms(found),
            _frequency(found),
            _similarity(found.similarity, "Similarity of covariances", "The Frobenius cosine between two layers."),
            _similarity(found.similarity_without_top, without, "A large change points to rogue dimensions."),
        ]
    return Page(render("diagnostics.html", title=title, panels=panels, longest=longest_table(tokenizer, found)))


def _kl(found: Diagnostics) -> Panel:
    figure = new_figure(2.9)
    axes = figure.subplots()
    axes.set_prop_cycle(color=[BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY])
    if lines := [axes.plot(curve.numpy())[0] for curve in found.kl.values()]:
        axes.legend(lines, list(found.kl))
    axes.set(xlabel="layer (0 is the embeddings)", ylabel="nats")
    axes.set_yscale("symlog", linthresh=1)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylim(bottom=0)
    axes.grid()
    return panel(figure, "KL to the final distribution", f"The mean over {found.tokens:,} tokens.")


def _norms(found: Diagnostics) -> Panel:
    figure = new_figure(2.9)
    axes = figure.subplots()
    axes.hist(found.norms.double().numpy(), bins=80, color=BLUE, log=True)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="norm", ylabel="tokens")
    return panel(figure, "Unembedding norms", f"The median is {found.norms.median():.3g}.")


def _frequency(found: Diagnostics) -> Panel:
    figure, seen = new_figure(2.9), found.counts > 0
    axes = figure.subplots()
    axes.scatter(
        found.counts[seen].numpy(), found.norms[seen].numpy(), s=4, color=BLUE, alpha=0.4, linewidths=0, rasterized=True
    )
    axes.set(xscale="log", xlabel="times in the texts", ylabel="norm")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    note = f"The correlation with log frequency is {words.number(found.frequency_correlation, '.2f')}."
    return panel(figure, "Norm against frequency", note)


def _similarity(matrix: Tensor, title: str, note: str) -> Panel:
    figure = new_figure(2.9, right=0.3)
    axes = figure.subplots()
    figure.colorbar(axes.imshow(matrix.numpy(), vmin=0, vmax=1, origin="lower", interpolation="none"))
    axes.set(xlabel="layer", ylabel="layer")
    return panel(figure, title, note)

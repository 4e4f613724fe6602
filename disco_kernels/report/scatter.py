"""One head's examples on their two principal components, as in the paper's figure 1."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from .drawing import BLUE, INK, ORANGE, Panel, new_figure, panel
from .words import percent, space_name, unit


def scatter_panel(entry: Mapping[str, Any]) -> Panel:
    figure = new_figure(3.3, left=0.68, bottom=0.75)
    axes = figure.subplots()
    means = {}
    for side, colour, marker in (("positive", BLUE, "o"), ("negative", ORANGE, "^")):
        points = np.asarray(entry[side], dtype=float).reshape(-1, 2)
        points = points[np.isfinite(points).all(axis=1)]
        if len(points):
            axes.plot(*points.T, marker, color=colour, markersize=4, markeredgewidth=0, alpha=0.65, label=side)
            means[side] = tuple(points.mean(axis=0))
    if means:
        axes.plot(*np.transpose(list(means.values())), "o", color=INK, markeredgecolor="white", label="class mean")
        figure.legend(loc="lower center", ncols=3, handletextpad=0.1, markerscale=1.3)
    if len(means) == 2:
        arrow = {"arrowstyle": "-|>", "color": INK, "linewidth": 1.6, "mutation_scale": 14}
        axes.annotate("", means["positive"], means["negative"], arrowprops=arrow | {"gid": "mean-difference"})
    axes.set(xlabel="First principal component", ylabel="Second principal component")
    axes.set_aspect("equal", adjustable="datalim")  # Stretching one axis would turn the arrow.
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5))
    title = f"{space_name(entry['space'])}, layer {entry['layer']}"
    if unit(entry["space"]) == "head":
        title += f", head {entry['head']}"
    return panel(figure, title, f"Accuracy {percent(entry['accuracy'])}.")

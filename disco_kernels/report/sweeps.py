"""Score and degradation against strength, for every trial of a search."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, PowerNorm
from matplotlib.ticker import PercentFormatter

from .drawing import GREY, INK, VERMILION, Panel, new_figure, panel
from .words import counted, heads_text, measured, method_name, number, space_name, strengths_text, unit

Trial = Mapping[str, Any]

_MEASURES = ("score", "degradation")
_SHARES = (0, 0.03, 0.1, 0.25, 0.5, 1)
_STAR: dict[str, Any] = {"marker": "*", "markersize": 14, "markeredgecolor": INK, "linestyle": "", "zorder": 5}


@dataclass(frozen=True)
class _Sweep:
    """One method's trials, and what they are read against."""

    trials: Sequence[Trial]
    choice: Trial | None
    baseline: float | None
    limit: float | None
    suppress: bool

    def is_chosen(self, trial: Trial) -> bool:
        return self.choice is not None and same_setting(trial, self.choice)

    def is_over_limit(self, trial: Trial) -> bool:
        return self.limit is not None and measured(trial["degradation"]) and trial["degradation"] > self.limit

    def measures(self) -> list[str]:
        return [name for name in _MEASURES if any(measured(trial[name]) for trial in self.trials)]


def same_setting(trial: Trial, choice: Trial) -> bool:
    """Whether a trial was run with the chosen strengths and numbers of heads."""
    return (
        trial["strengths"].keys() == choice["strengths"].keys()
        and all(math.isclose(x, choice["strengths"][space], rel_tol=1e-6) for space, x in trial["strengths"].items())
        and all(choice["heads"].get(space, count) == count for space, count in trial["heads"].items())
    )


def sweep_panels(
    trials: Sequence[Trial], choices: Mapping[str, Trial], *, limit: float | None, suppress: bool
) -> list[Panel]:
    """A panel for each method with something measured. ``choices`` holds the heads and strengths chosen, by method."""
    baseline = next((t["score"] for t in trials if not t["strengths"] and measured(t["score"])), None)
    by_method = defaultdict(list)
    for trial in trials:
        if trial["strengths"]:
            by_method[trial["method"]].append(trial)
    panels = []
    for method, own in by_method.items():
        sweep = _Sweep(own, choices.get(method), baseline, limit, suppress)
        if sweep.measures():
            draw = _plane if len(own[0]["strengths"]) == 2 else _lines
            panels.append(draw(sweep, method_name(method)))
    return panels


def _note(sweep: _Sweep) -> str:
    note = f"{counted(len(sweep.trials), 'trial')}."
    if sweep.choice and sweep.choice["strengths"]:
        note += f" Chosen: strength {strengths_text(sweep.choice['strengths'])}; {heads_text(sweep.choice['heads'])}."
    if ungraded := sum(trial["ungraded"] for trial in sweep.trials):
        note += f" {counted(ungraded, 'answer')} ungraded."
    return note


def _lines(sweep: _Sweep, title: str) -> Panel:
    """One strength: a line for each number of heads."""
    (space,) = sweep.trials[0]["strengths"]
    by_count = defaultdict(list)
    for trial in sorted(sweep.trials, key=lambda trial: trial["strengths"][space]):
        by_count[trial["heads"].get(space, math.inf)].append(trial)
    legend = 0.3 + 0.17 * max(2, math.ceil(len(by_count) / 5))
    measures = sweep.measures()
    figure = new_figure(1.5 + 0.9 * len(measures) + legend + 0.4, left=0.68, bottom=legend + 0.4)
    rows = figure.subplots(len(measures), squeeze=False, sharex=True)[:, 0]
    colours = colormaps["viridis"](np.linspace(0.05, 0.78, len(by_count)))
    for axes, measure in zip(rows, measures, strict=True):
        for count, colour, marker in zip(sorted(by_count), colours, cycle("os^Dv")):
            points = _points(by_count[count], space, measure)
            label = "all" if count == math.inf else str(count)
            axes.plot(*points, color=colour, marker=marker, markersize=2.8, linewidth=1, label=label)
        chosen = _points([trial for trial in sweep.trials if sweep.is_chosen(trial)], space, measure)
        if chosen.size:
            axes.plot(*chosen, color=VERMILION, gid=f"chosen-{measure}", **_STAR)
        if sweep.choice and space in sweep.choice["strengths"]:
            axes.axvline(sweep.choice["strengths"][space], color=VERMILION, linewidth=0.8, linestyle=":", zorder=1)
        if measure == "score":
            _reference(axes, sweep.baseline, "unsteered")
        else:
            _degradation_axis(axes, sweep)
        axes.set_ylabel(measure.capitalize())
        axes.grid()
    _strength_axis(rows[-1], "x", [trial["strengths"][space] for trial in sweep.trials], "Strength")
    figure.legend(
        *rows[0].get_legend_handles_labels(),
        title=f"{unit(space).capitalize()}s steered",
        title_fontsize=8,
        loc="upper center",
        bbox_to_anchor=(0.55, legend / figure.get_figheight()),
        ncols=5,
        columnspacing=1,
        handletextpad=0.4,
        labelspacing=0.3,
    )
    return panel(figure, title, _note(sweep))


def _points(trials: Sequence[Trial], space: str, measure: str) -> np.ndarray:
    return np.reshape([(t["strengths"][space], t[measure]) for t in trials if measured(t[measure])], (-1, 2)).T


def _reference(axes: Axes, level: float | None, label: str) -> None:
    if level is not None:
        axes.axhline(level, color=INK, linewidth=0.9, linestyle="--", gid=label.split()[0])
        # Scores leave the unsteered level, and degradation crosses its limit, towards the right.
        right = label == "unsteered"
        axes.annotate(
            label,
            (1 if right else 0.01, level),
            xycoords=axes.get_yaxis_transform(),
            xytext=(0, 3),
            textcoords="offset points",
            horizontalalignment="right" if right else "left",
            fontsize=8,
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.75, "pad": 0.5},
        )


def _degradation_axis(axes: Axes, sweep: _Sweep) -> None:
    # On a linear scale, a limit of a few percent could not be told from zero.
    axes.set_yscale("function", functions=(lambda y: np.sign(y) * np.sqrt(np.abs(y)), lambda y: y * np.abs(y)))
    axes.set_yticks(_SHARES)
    axes.set_ylim(-0.005, 1.12)
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    if sweep.limit is not None:
        _reference(axes, sweep.limit, f"limit {100 * sweep.limit:g}%")


def _plane(sweep: _Sweep, title: str) -> Panel:
    """Two strengths: they take both axes, so the measure becomes a colour."""
    first, second = sweep.trials[0]["strengths"]
    measures = sweep.measures()
    figure = new_figure(0.94 + 1.6 * len(measures), left=0.68, right=0.5)
    rows = figure.subplots(len(measures), squeeze=False, sharex=True)[:, 0]
    for axes, measure in zip(rows, measures, strict=True):
        trials = _best_at_each_point(sweep, measure)
        x, y = np.transpose([(trial["strengths"][first], trial["strengths"][second]) for trial in trials])
        values = np.array([trial[measure] for trial in trials])
        norm = Normalize(values.min(), values.max()) if measure == "score" else PowerNorm(0.5, 0, 1)
        over = np.array([sweep.is_over_limit(trial) for trial in trials])
        if over.any():
            axes.scatter(x[over], y[over], 16, values[over], marker="x", norm=norm, linewidths=1.2, gid="over-limit")
        dots = axes.scatter(x[~over], y[~over], 26, values[~over], norm=norm, edgecolors="white", linewidths=0.3)
        if sweep.choice and sweep.choice["strengths"].keys() == {first, second}:
            at = sweep.choice["strengths"]
            axes.plot(at[first], at[second], color=VERMILION, gid=f"chosen-{measure}", **_STAR)
        bar = figure.colorbar(
            dots,
            fraction=0.05,
            pad=0.03,
        )
        if measure == "degradation":
            bar.set_ticks(_SHARES, labels=[f"{share:.0%}" for share in _SHARES])
        bar.ax.tick_params(labelsize=8)
        axes.set_title(measure.capitalize(), loc="left", x=0.02, y=0.85, fontsize=9, color=GREY)
        _strength_axis(axes, "y", [t["strengths"][second] for t in sweep.trials], f"{space_name(second)} strength")
        axes.grid()
    _strength_axis(rows[-1], "x", [t["strengths"][first] for t in sweep.trials], f"{space_name(first)} strength")
    note = " Each point is the best trial at a pair of strengths"
    return panel(figure, title, _note(sweep) + note + ("." if sweep.limit is None else "; a cross is over the limit."))


def _best_at_each_point(sweep: _Sweep, measure: str) -> list[Trial]:
    def merit(trial: Trial) -> tuple[bool, bool, float]:
        score = trial["score"] * (-1 if sweep.suppress else 1) if measured(trial["score"]) else -math.inf
        return sweep.is_chosen(trial), not sweep.is_over_limit(trial), score

    ranked = sorted((trial for trial in sweep.trials if measured(trial[measure])), key=merit)
    return list({frozenset(trial["strengths"].items()): trial for trial in ranked}.values())


def _strength_axis(axes: Axes, name: str, strengths: Sequence[float], label: str) -> None:
    """A logarithmic axis that also takes zero and negative strengths. Stronger is always further from the origin."""
    sizes = [abs(strength) for strength in strengths if strength] or [1.0]
    least, most = min(sizes) / 1.4, max(sizes) * 1.4
    sign = -1 if min(strengths) < 0 and max(strengths) <= 0 else 1
    weakest = min(sign * strength for strength in strengths)
    start = least if weakest > 0 else min(weakest * 1.4, -least / 4)
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    steps = (1,) if most / least > 1000 or weakest < 0 else (1, 3) if most / least > 60 else (1, 2, 5)
    ticks = [step * 10.0**power for power in powers for step in steps if least <= step * 10.0**power <= most]
    if len(ticks) < 2:
        ticks = sorted({min(sizes), max(sizes)})
    ticks = [sign * tick for tick in (*ticks, 0, *(-tick for tick in ticks)) if tick >= start]
    getattr(axes, f"set_{name}scale")("symlog", linthresh=least)
    getattr(axes, f"set_{name}ticks")(ticks, [number(tick + 0.0, ".4g") for tick in ticks])
    axes.set(**{f"{name}lim": (sign * start, sign * most), f"{name}label": label})
    axes.minorticks_off()

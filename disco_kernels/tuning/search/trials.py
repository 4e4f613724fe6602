"""Makes the measurements that a search's procedures ask for, and remembers them."""

from collections.abc import Sequence
from typing import Any

from ...steering import Steering
from ..scorers.bench import Bench
from ..scorers.measuring import mean, measure
from .journal import Journal, Value
from .methods import METHODS
from .procedures import Measurement, Procedure, Setting


class Trials:
    def __init__(
        self, bench: Bench, steering: Steering, jobs: dict[str, Any], journal: Journal, width: int, bar: Any
    ) -> None:
        self._bench, self._steering, self._jobs, self._journal = bench, steering, jobs, journal
        self._width, self._bar = width, bar
        self._candidates: dict[Setting, Steering | None] = {Setting(): None}
        self.values = journal.values
        self.used: dict[Measurement, None] = {}  # in order, and without those that were only run ahead

    def check_grades(self, measures: list[str]) -> None:
        for name, value in zip(measures, self._answer([(name, Setting()) for name in measures], []), strict=True):
            if value is None:
                raise ValueError(f"{self._jobs[name][0].name!r} gave no readable grade for the unsteered model")

    def run(self, procedure: Procedure[Any]) -> Any:
        reply: Any = None
        while True:
            try:
                ask = procedure.send(reply)
            except StopIteration as stop:
                return stop.value
            reply = self._answer(*ask)

    def _answer(self, needed: list[Measurement], likely: list[Measurement]) -> list[float | None]:
        for name in self._jobs:
            now, later = ([s for n, s in each if n == name and (n, s) not in self.values] for each in (needed, likely))
            # Rows that the last batch has to spare go to what will probably be asked for next.
            settings = list(dict.fromkeys(now + later))[: -(-len(set(now)) // self._width) * self._width]
            for first in range(0, len(settings), self._width):
                batch = settings[first : first + self._width]
                self._journal.add({(name, s): v for s, v in zip(batch, self.measure(name, batch), strict=True)})
                self._bar.update(len(batch))
        self.used |= dict.fromkeys(needed)
        return [self._trusted_mean(*each) for each in needed]

    def measure(self, name: str, settings: Sequence[Setting]) -> list[Value]:
        scorer, pairs = self._jobs[name]
        rows = measure(scorer, self._bench.of(list(map(self._candidate, settings))), pairs, self._journal.team)
        return [Value(mean(row), len(pairs) - len(row)) for row in rows]

    def _trusted_mean(self, name: str, setting: Setting) -> float | None:
        """A setting's mean grade. None with under half the unsteered model's number of grades: a few may flatter."""
        value, count = self.values[name, setting], len(self._jobs[name][1])
        usual = self.values.get((name, Setting()), value)
        return value.mean if 2 * (count - value.ungraded) >= count - usual.ungraded else None

    def _candidate(self, setting: Setting) -> Steering | None:
        if setting not in self._candidates:
            if len(self._candidates) > 256:  # each holds its vectors
                self._candidates = {Setting(): None}
                self._bench.forget_steered_answers()
            heads = dict(setting.heads)
            self._candidates[setting] = self._steering.only(*heads).top(**heads).at(**dict(setting.strengths))
        return self._candidates[setting]

    def trials(self, spaces: Sequence[str]) -> list[dict[str, Any]]:
        """The trials that steered no space but these."""
        names = {spaces: method for method, spaces in METHODS.items()} | {(): "unsteered"}
        trials: dict[Setting, dict[str, Any]] = {}
        for name, setting in self.used:
            heads, value = dict(setting.heads), self.values[name, setting]
            if set(heads) <= set(spaces):
                blank = {"method": names[tuple(heads)], "heads": heads, "strengths": dict(setting.strengths)}
                trial = trials.setdefault(setting, blank | {"score": None, "degradation": None, "ungraded": 0})
                trial |= {name: value.mean, "ungraded": trial["ungraded"] + value.ungraded * (name != "margin")}
        return list(trials.values())

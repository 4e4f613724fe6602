"""Makes the measurements that a search's procedures ask for, and remembers them."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from ...steering import Steering
from ..scorers.measuring import grades_by_pair
from .jobs import Job, counts_margins
from .journal import Grade, Journal, Value
from .methods import METHODS
from .procedures import Ask, Measurement, Procedure, Setting, Tally, drive

_ROWS_A_CANDIDATE = 16  # where candidates share a batch, a smaller one is hardly quicker
_SOFTNESS = 0.3  # of a typical unsteered margin
# Told, after each batch: the measure, its settings, the number of grades made, and the seconds that they took.
Listener = Callable[[str, Sequence[Setting], int, float], None]


class Trials:
    def __init__(self, steering: Steering, jobs: dict[str, Job], journal: Journal, width: int) -> None:
        self._steering, self.jobs, self._journal, self._width = steering, jobs, journal, width
        self._orders = {name: job.order() for name, job in jobs.items()}
        self._from_margins = counts_margins(jobs["score"].scorer)
        self._candidates: dict[Setting, Steering | None] = {Setting(): None}
        self.used: dict[Measurement, Tally] = {}  # in order, and without those that were only run ahead
        self.listener: Listener = lambda *_: None

    def check_grades(self, measures: list[str]) -> None:
        for name in measures:
            if self.mean(name, Setting()) is None:
                raise ValueError(f"{self.jobs[name].scorer.name!r} gave no readable grade for the unsteered model")

    def run[T](self, procedure: Procedure[T]) -> T:
        return drive(procedure, self._answer)

    def mean(self, name: str, setting: Setting) -> float | None:
        """Over all the pairs."""
        return self._answer(Ask([Measurement(name, setting)], []))[0].mean

    def source(self, asked: Measurement) -> tuple[str, int]:
        """The job whose grades give that measurement, and how many of them it takes."""
        name = "margin" if self._from_margins and asked.name in ("score", "soft score") else asked.name
        return name, asked.pairs or len(self.jobs[name].pairs)

    def grades(self, name: str, setting: Setting) -> list[Grade]:
        """Those that a job has made so far, in its order."""
        return self._journal.grades.get((self.jobs[name].name, setting), [])

    def known(self, asked: Measurement) -> Tally | None:
        name, count = self.source(asked)
        if len(grades := self.grades(name, asked.setting)) >= count:
            return self.tally(asked, grades[:count])
        # Older journals hold only means over all the pairs. Such a mean settles any question of degradation.
        job = self.jobs.get(asked.name)
        whole = job and self._journal.means.get((job.name, asked.setting))
        if job and whole and (count == len(job.pairs) or asked.name == "degradation"):
            return Tally(whole.mean, len(job.pairs) - whole.ungraded, len(job.pairs))
        return None

    def tally(self, asked: Measurement, grades: Sequence[Grade]) -> Tally:
        """The measurement, from its source's grades."""
        graded = [grade for grade in grades if grade is not None]
        if asked.name == "soft score":
            usual = [margin for margin in self.grades("margin", Setting())[: len(grades)] if margin is not None]
            scale = _SOFTNESS * math.sqrt(math.fsum(margin**2 for margin in usual) / max(len(usual), 1)) or 1.0
            graded = [(1 + math.tanh(margin / scale / 2)) / 2 for margin in graded]
        elif asked.name == "score" and self._from_margins:
            graded = [float(margin > 0) for margin in graded]
        return Tally(math.fsum(graded) / len(graded) if graded else None, len(graded), len(grades))

    def _answer(self, ask: Ask) -> list[Tally]:
        # A soft score's scale comes from the unsteered margins.
        scales = [each._replace(setting=Setting()) for each in ask.needed if each.name == "soft score"]
        now, later = self._missing(scales + ask.needed), self._missing(ask.likely)
        for (name, first, count), settings in now.items():
            # Rows that the last batch has to spare go to what will probably be asked for next.
            spare = [each for each in later.get((name, first, count), []) if each not in settings]
            settings += spare[: -len(settings) % self._width]
            for start in range(0, len(settings), self._width):
                self._extend(name, settings[start : start + self._width], count)
        tallies = [tally for each in ask.needed if (tally := self.known(each))]
        self.used.update(zip(ask.needed, tallies, strict=True))
        return [self._trusted(*each) for each in zip(ask.needed, tallies, strict=True)]

    def _missing(self, asked: Sequence[Measurement]) -> dict[tuple[str, int, int], list[Setting]]:
        """The settings that lack grades, by job and by the grades that they have and need."""
        groups: dict[tuple[str, int, int], dict[Setting, None]] = {}
        for each in asked:
            if self.known(each) is None:
                name, count = self.source(each)
                groups.setdefault((name, len(self.grades(name, each.setting)), count), {})[each.setting] = None
        return {key: list(settings) for key, settings in groups.items()}

    def _extend(self, name: str, settings: Sequence[Setting], count: int) -> None:
        """Grades the first ``count`` pairs under those settings, and more of them if the batch would be small."""
        if not (settings := [each for each in settings if len(self.grades(name, each)) < count]):
            return
        job, began = self.jobs[name], time.monotonic()
        first, before = min(len(self.grades(name, each)) for each in settings), job.bench.tokens
        least = _ROWS_A_CANDIDATE * (self._width - 1) // len(settings)
        rows = self._grade(name, settings, first, max(count, first + least))
        tokens = sum(self._journal.team.each(lambda: job.bench.tokens - before))
        self._journal.add(job.name, dict(zip(settings, rows, strict=True)), first, tokens)
        self.listener(name, settings, sum(map(len, rows)), time.monotonic() - began)

    def _grade(self, name: str, settings: Sequence[Setting], first: int, stop: int) -> list[list[Grade]]:
        job, order = self.jobs[name], self._orders[name][first:stop]
        bench, indices = job.bench.of(list(map(self.candidate, settings))), sorted(order)
        rows = grades_by_pair(job.scorer, bench, job.pairs.select(indices), self._journal.team)
        return [list(map(dict(zip(indices, row, strict=True)).__getitem__, order)) for row in rows]

    def repeat(self, name: str, setting: Setting) -> Value | None:
        """A journal's measurement over all the pairs, made afresh. None if this search has no use for it."""
        for measure, job in self.jobs.items():
            if job.name == name and measure != "margin":
                source, count = self.source(asked := Measurement(measure, setting))
                tally = self.tally(asked, *self._grade(source, [setting], 0, count))
                return Value(tally.mean, tally.pairs - tally.graded)
        return None

    def _trusted(self, asked: Measurement, tally: Tally) -> Tally:
        """Has no mean with under half the unsteered model's share of grades, since a few may flatter."""
        name = {"soft score": "score", "short degradation": "degradation"}.get(asked.name, asked.name)
        usual = self.known(Measurement(name, Setting())) if 2 * tally.graded < tally.pairs else None
        enough = usual is None or 2 * tally.graded * usual.pairs >= usual.graded * tally.pairs
        return tally if enough else tally._replace(mean=None)

    def candidate(self, setting: Setting) -> Steering | None:
        if setting not in self._candidates:
            if len(self._candidates) > 256:  # each holds its vectors
                self._candidates = {Setting(): None}
                for job in self.jobs.values():
                    job.bench.forget_steered_answers()
            heads = dict(setting.heads)
            self._candidates[setting] = self._steering.only(*heads).top(**heads).at(**dict(setting.strengths))
        return self._candidates[setting]

    def records(self) -> dict[Setting, dict[str, Any]]:
        """Each trial, with the fullest measurement of each kind that was asked for."""
        names = {spaces: method for method, spaces in METHODS.items()} | {(): "unsteered"}
        fullest: dict[Setting, dict[str, Tally]] = {}
        for asked, tally in self.used.items():
            if asked.name == "soft score":
                asked = asked._replace(name="score")
                tally = self.known(asked) or tally
            tallies = fullest.setdefault(asked.setting, {})
            tallies[asked.name] = max(tally, tallies.get(asked.name, tally), key=lambda each: each.pairs)
        records, nothing = {}, Tally(None, 0, 0)
        for setting, tallies in fullest.items():
            score = tallies.get("score", nothing)
            flags = tallies.get("degradation") or tallies.get("short degradation", nothing)
            records[setting] = {
                "method": names[tuple(dict(setting.heads))],
                "heads": dict(setting.heads),
                "strengths": dict(setting.strengths),
                "score": score.mean,
                "scored": score.pairs,
                "degradation": flags.mean,
                "answered": flags.pairs,
                "ungraded": sum(each.pairs - each.graded for each in (score, flags)),
                "drift": None,
            } | ({"margin": tallies["margin"].mean} if "margin" in tallies else {})
        return records

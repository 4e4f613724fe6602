"""The searches of the paper's appendix F, as pure logic.

A procedure is a generator. It yields the measurement that it needs next, with those it may need after that, and is
sent the value. Running those early as further batch rows therefore never changes an outcome.
"""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...steering.spaces import LAYER_SPACES
from .methods import METHODS

NO_MERIT = -float("inf")  # the score of a setting with too few grades
_FIRST_ANSWERS = 16


class Setting(NamedTuple):
    """The number of heads and the strength in each steered space. Empty for the unsteered model."""

    heads: tuple[tuple[str, int], ...] = ()
    strengths: tuple[tuple[str, float], ...] = ()

    def scaled(self, *factors: float) -> "Setting":
        """A copy with its strengths multiplied by one factor, or by one for each space."""
        scaled = zip(self.strengths, factors * (len(self.strengths) // len(factors)), strict=True)
        return self._replace(strengths=tuple((space, float(f"{s * factor:.6g}")) for (space, s), factor in scaled))

    def beside(self, other: "Setting") -> "Setting":
        return Setting(self.heads + other.heads, self.strengths + other.strengths)


class Measurement(NamedTuple):
    name: str  # "score", "soft score", "margin", "degradation" or "short degradation"
    setting: Setting
    pairs: int | None = None  # how many, counted from the first; None is all


class Tally(NamedTuple):
    mean: float | None  # None if there are too few grades
    graded: int
    pairs: int  # may be more than were asked for


class Ask(NamedTuple):
    needed: list[Measurement]
    likely: list[Measurement]  # most likely first


class Merit(NamedTuple):
    """How good a setting is; both parts are negated when suppressing. The margin only decides between equal scores."""

    score: float
    margin: float = 0.0


class Found(NamedTuple):
    setting: Setting
    merit: Merit


type Procedure[T] = Generator[Ask, list[Tally], T]
Choices = dict[str, list[Found | None]]  # by method, the preferred first


@dataclass(frozen=True)
class Effort:
    ladder: tuple[float, ...] = (0.01, 0.05, 0.1, 0.5, 1, 5, 10, 15, 20, 30, 50, 100)
    bisections: int = 6
    grid: int = 10
    # Shares of a model's heads to try. For LLaMA 3.1 8B these are the paper's seeds.
    head_shares: tuple[float, ...] = (3 / 64, 35 / 128, 1 / 2, 3 / 4, 1)
    refinements: int = 3
    dense: tuple[float, ...] = (0.025, 0.05, 0.075, *(i / 10 for i in range(1, 41)), *(i / 5 for i in range(21, 41)))
    peak_ladder: tuple[float, ...] = (0.005, 0.05, 0.1, 0.5, 1, 2, 5, 10)
    peak_rounds: int = 4
    scored_pairs: int | None = None
    answered_pairs: int | None = None
    max_new_tokens: int = 256


FULL = Effort()
RACE = Effort(head_shares=(3 / 64, 35 / 128, 1 / 2, 1))
QUICK = Effort(
    ladder=(0.1, 0.3, 1, 3, 10, 30), bisections=2, grid=3, head_shares=(1 / 2,), refinements=0,
    dense=(0.1, 0.3, 0.6, 1, 2, 4), peak_ladder=(0.1, 0.5, 2), peak_rounds=1,
    scored_pairs=32, answered_pairs=16, max_new_tokens=24,
)  # fmt: skip


def drive[T](procedure: Procedure[T], answer: Callable[[Ask], list[Tally]]) -> T:
    """Runs a procedure to its end."""
    reply: Any = None
    while True:
        try:
            ask = procedure.send(reply)
        except StopIteration as stop:
            result: T = stop.value
            return result
        reply = answer(ask)


def together[T](procedures: Sequence[Procedure[T]]) -> Procedure[list[T]]:
    """Runs independent procedures side by side, so that their measurements share batches."""
    results: dict[int, T] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(procedures)))
    while True:
        asks = {}
        for index, reply in replies.items():
            try:
                asks[index] = procedures[index].send(reply)
            except StopIteration as stop:
                results[index] = stop.value
        if not asks:
            return [results[index] for index in range(len(procedures))]
        ranked = sorted(
            ((rank, each) for ask in asks.values() for rank, each in enumerate(ask.likely)), key=lambda r: r[0]
        )
        values = iter((yield Ask([each for ask in asks.values() for each in ask.needed], [each for _, each in ranked])))
        replies = {index: [next(values) for _ in ask.needed] for index, ask in asks.items()}


@dataclass(frozen=True)
class Search:
    procedure: str  # "bounded" by degradation, "dense" for multiple choice, or "peak" for True x Info
    sign: int
    limit: float
    effort: Effort
    pairs: int  # that are scored
    prompts: int  # that are answered, to measure degradation
    by_margin: bool = False  # the unsteered score cannot be bettered

    def choices(self, methods: Sequence[str], heads: Mapping[str, int]) -> Procedure[Choices]:
        """Each method's best setting. DISCO-QV's is followed by q's and v's own, in case one spoils the other."""
        found = dict(zip(heads, (yield from together([self.one_space(*each) for each in heads.items()])), strict=True))
        choices = {method: [found[space] for space in METHODS[method]] for method in methods}
        if "disco-qv" in methods:
            alone = best_first(choices["disco-qv"])
            choices["disco-qv"] = [(yield from self.joint(found["q"], found["v"])), *alone]
        return choices

    def first_to_beat_unsteered(self, choices: Sequence[Found | None]) -> Procedure[Found | None]:
        (unsteered,) = yield from self.merits([Setting()])
        return next((each for each in choices if each and each.merit > unsteered), None)

    def one_space(self, space: str, heads: int) -> Procedure[Found | None]:
        """The best number of heads, or of layers, and its best strength. None if every strength degrades."""
        counts = self.head_counts(space, heads)
        found: dict[int, Found | None] = {}
        best = None
        for _ in range(1 + (0 if space in LAYER_SPACES else self.effort.refinements)):
            units = [self.unit_setting(space, count) for count in sorted(counts)]
            found |= zip(sorted(counts), (yield from together([self._strength(unit) for unit in units])), strict=True)
            leader = max(filter(None, found.values()), key=lambda each: each.merit, default=None)
            if leader is None or leader is best:
                break
            best, count = leader, leader.setting.heads[0][1]
            counts = {round(middle) for middle in _midpoints(sorted(found), count)} - set(found)
        return best

    def joint(self, q: Found | None, v: Found | None) -> Procedure[Found | None]:
        if q is None or v is None:
            return q or v
        both = q.setting.beside(v.setting)
        if self.procedure == "dense":
            return (yield from self._best([both.scaled(i, j) for i in self._steps(2) for j in self._steps()]))
        return (yield from self._best([both.scaled(step) for step in self._steps()]))

    def head_counts(self, space: str, heads: int) -> set[int]:
        return {1, heads} if space in LAYER_SPACES else {max(1, round(s * heads)) for s in self.effort.head_shares}

    def unit_setting(self, space: str, count: int) -> Setting:
        return Setting(((space, count),), ((space, float(self.sign)),))

    def _steps(self, density: int = 1) -> list[float]:
        count = self.effort.grid * density
        return [step / count for step in range(1, count + 1)]

    def _strength(self, unit: Setting) -> Procedure[Found | None]:
        return {"bounded": self._bounded, "dense": self._dense, "peak": self._peak}[self.procedure](unit)

    def merits(
        self, settings: Sequence[Setting], likely: Sequence[Setting] = (), pairs: int | None = None, soft: bool = False
    ) -> Procedure[list[Merit]]:
        columns = []
        for name in ["soft score"] if soft else ["score", "margin"] if self.by_margin else ["score"]:
            tallies = yield _ask(name, settings, likely, pairs)
            columns.append([NO_MERIT if each.mean is None else self.sign * each.mean for each in tallies])
        return list(map(Merit, *columns))

    def _is_fluent(self, setting: Setting, likely: Sequence[Setting] = ()) -> Procedure[bool]:
        return not (yield from self.rejected_after("degradation", setting, likely))

    def rejected_after(self, name: str, setting: Setting, likely: Sequence[Setting] = ()) -> Procedure[int]:
        """Answers more and more prompts. Returns how many showed that too many degrade, or 0 if all pass."""
        answered = _FIRST_ANSWERS
        while True:
            (tally,) = yield _ask(name, [setting], likely, min(answered, self.prompts))
            if tally.pairs == self.prompts:
                return 0 if tally.mean is not None and tally.mean <= self.limit else tally.pairs
            most = self.prompts - (tally.pairs - tally.graded)
            if tally.mean is not None and self.too_many(tally.mean * tally.graded, tally.graded, most):
                return tally.pairs
            answered += max(min(answered, 64), answered // 4)  # small batches are slow

    def too_many(self, degraded: float, answered: int, most: int) -> bool:
        """Whether the share is over the limit even if all the other answers, up to ``most``, are sound."""
        return degraded / most > self.limit + 1e-9  # a count that was worked out from a mean may be a hair too high

    def _best(self, settings: Sequence[Setting]) -> Procedure[Found | None]:
        """The best setting that keeps to any degradation limit. Ties go to the earlier, weaker one."""
        merits = yield from self.merits(settings)
        ranked = best_first(map(Found, settings, merits))
        for place, found in enumerate(ranked):
            if found.merit.score == NO_MERIT:
                break
            runners_up = [each.setting for each in ranked[place + 1 : place + 3]]
            if self.procedure != "bounded" or (yield from self._is_fluent(found.setting, runners_up)):
                return found
        return None

    def _bounded(self, unit: Setting) -> Procedure[Found | None]:
        """Telescopic search, bisection to the degradation point, then a grid below it."""
        ladder, low, high = self.effort.ladder, 0.0, None
        for rung, strength in enumerate(ladder):
            if not (yield from self._is_fluent(unit.scaled(strength), [unit.scaled(s) for s in ladder[rung + 1 :]])):
                high = strength
                break
            low = strength
        for left in range(self.effort.bisections if high else 0, 0, -1):
            assert high is not None
            shares = [0.25, 0.75, 0.125, 0.375, 0.625, 0.875][: min(6, 2**left - 2)]
            likely, middle = [unit.scaled(low + (high - low) * share) for share in shares], (low + high) / 2
            low, high = (middle, high) if (yield from self._is_fluent(unit.scaled(middle), likely)) else (low, middle)
        return (yield from self._best([unit.scaled(low * step) for step in self._steps()])) if low else None

    def _dense(self, unit: Setting) -> Procedure[Found | None]:
        """Every strength of a fine grid, until the accuracy falls from above chance to below it."""
        settings, chance = [unit.scaled(strength) for strength in self.effort.dense], self.sign * 0.5
        (highest,) = yield from self.merits([Setting()])
        for count, setting in enumerate(settings, 1):
            (merit,) = yield from self.merits([setting], settings[count:])
            if merit.score < chance <= highest.score:
                break
            highest = max(highest, merit)
        return (yield from self._best(settings[:count]))

    def _peak(self, unit: Setting) -> Procedure[Found | None]:
        """A ladder, a grid over the part of it that beats the unsteered model, then halving around the best."""
        ladder = self.effort.peak_ladder
        baseline, *climbed = yield from self.merits([Setting(), *map(unit.scaled, ladder)])
        merits = dict(zip(ladder, climbed, strict=True))
        good = [rung for rung, merit in enumerate(climbed) if merit > baseline] or [climbed.index(max(climbed))]
        low, high = ladder[max(good[0] - 1, 0)], ladder[min(good[-1] + 1, len(ladder) - 1)]
        fresh = [low + (high - low) * step for step in self._steps()]
        for round_number in range(1 + self.effort.peak_rounds):
            before, new = max(merits.values()), (yield from self.merits([unit.scaled(s) for s in fresh]))
            merits |= zip(fresh, new, strict=True)
            if round_number and all(merit < before for merit in new):
                break
            fresh = _midpoints(sorted(merits), max(sorted(merits), key=merits.__getitem__))
        return (yield from self._best([unit.scaled(strength) for strength in sorted(merits)]))


def best_first(found: Iterable[Found | None]) -> list[Found]:
    return sorted(filter(None, found), key=lambda each: each.merit, reverse=True)


def _ask(name: str, needed: Sequence[Setting], likely: Sequence[Setting], pairs: int | None) -> Ask:
    return Ask(*([Measurement(name, each, pairs) for each in settings] for settings in (needed, likely)))


def _midpoints(ordered: Sequence[float], centre: float) -> list[float]:
    at = ordered.index(centre)
    return [(centre + ordered[beside]) / 2 for beside in (at - 1, at + 1) if 0 <= beside < len(ordered)]

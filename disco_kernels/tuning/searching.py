"""``search``: finds the heads and strengths that work best, by running the procedures on a model."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm.auto import tqdm

from ..data import Pair
from ..models.families import find_decoder, geometry_of
from ..models.patching import borrowed
from ..steering import Steering
from .bench import Bench
from .examples import as_pairs, digest, marks, model_digest, pairs_digest, tensors_digest, tokenizer_digest
from .journal import Journal, Value
from .measuring import mean, measure
from .procedures import FULL, QUICK, Found, Measurement, Procedure, Search, Setting, together
from .ranks import team_for
from .scorers import Disfluency, Preference, Scorer

# In the order of the paper's table 1.
METHODS = {
    "caa": ("residual",), "iti": ("head_out",), "post-attn": ("post_attn",), "mlp-in": ("mlp_in",),
    "mlp-out": ("mlp_out",), "comm": ("attn_in",), "attn-out": ("attn_out",),
    "disco-q": ("q",), "disco-v": ("v",), "disco-qv": ("q", "v"), "keys": ("k",),
}  # fmt: skip
PAPER_METHODS = tuple(method for method in METHODS if method != "keys")


def spaces_of(methods: Sequence[str]) -> list[str]:
    for method in methods:
        if method not in METHODS:
            raise ValueError(f"unknown method {method!r}; the methods are {', '.join(METHODS)}")
    return list(dict.fromkeys(space for method in methods for space in METHODS[method]))


def search(
    model: Any,
    tokenizer: Any,
    steering: Steering,
    validation: Iterable[Pair],
    *,
    method: str = "disco-qv",
    **options: Any,
) -> Steering:
    """A copy of ``steering`` with the best masks and strengths for one method, and every trial in ``.trials``.

    The options are those of ``search_methods``.
    """
    return search_methods(model, tokenizer, steering, validation, methods=[method], **options)[method]


def search_methods(
    model: Any,
    tokenizer: Any,
    steering: Steering,
    validation: Iterable[Pair],
    *,
    methods: Sequence[str] = PAPER_METHODS,
    direction: str = "promote",
    scorer: Scorer | None = None,
    degradation: Scorer | None = None,
    limit: float = 0.03,
    quick: bool = False,
    max_new_tokens: int | None = None,
    journal: str | os.PathLike[str] | None = None,
    candidates: int | None = None,
    progress: bool | None = None,
    distributed: bool | None = None,
) -> dict[str, Steering]:
    """The paper's search (appendix F) for several methods, which share their trials.

    Args:
        steering: From ``estimate``, with accuracy in the methods' spaces.
        validation: The pairs to choose by.
        direction: "promote" maximises the score with positive strengths; "suppress" minimises it with negative ones.
        scorer: ``Preference()`` by default. It also decides the procedure.
        degradation: Gives 1 for a degraded answer; ``Disfluency()`` by default.
        limit: The largest share of degraded answers to accept.
        quick: Use fewer pairs, strengths and head counts.
        max_new_tokens: The length of generated answers: 256 by default, and 24 if ``quick``.
        journal: A file that keeps finished trials. A search that finds them there does not repeat them.
        candidates: How many settings run together as batch rows: by default 16 on a GPU and 1 otherwise.
        progress: Whether to show a progress bar; by default on a terminal.
        distributed: Under ``torchrun``, ranks that make the same call share its work. True insists on that, and
            False works alone.
    """
    spaces, scorer, degradation = spaces_of(methods), scorer or Preference(), degradation or Disfluency()
    procedure, effort = getattr(scorer, "procedure", "bounded"), QUICK if quick else FULL
    width = (16 if model.device.type == "cuda" else 1) if candidates is None else candidates
    length = effort.max_new_tokens if max_new_tokens is None else max_new_tokens
    if direction not in ("promote", "suppress"):
        raise ValueError(f"direction must be 'promote' or 'suppress', not {direction!r}")
    if procedure not in ("bounded", "dense", "peak"):
        raise ValueError(f"a scorer's procedure must be 'bounded', 'dense' or 'peak', not {procedure!r}")
    if not 0 <= limit <= 1 or width < 1 or length < 1:
        raise ValueError("limit must be from 0 to 1, and candidates and max_new_tokens at least 1")
    steering.validate(geometry_of(find_decoder(model)[0]))
    for space in spaces:
        if space not in steering.accuracy:
            raise ValueError(f"the search needs the accuracy of {space!r}: estimate that space, with validation pairs")
    pairs = as_pairs(validation, "validation", paired=True)
    scored = pairs.sample(effort.scored_pairs or len(pairs))
    jobs = {"score": (scorer, scored), "degradation": (degradation, scored.sample(effort.answered_pairs or len(pairs)))}
    identity = {
        "model": model_digest(model),
        "tokenizer": tokenizer_digest(tokenizer),
        "steering": tensors_digest([*steering.vectors.values(), *steering.accuracy.values()]),
        "data": pairs_digest(*(each for _, each in jobs.values())),
        "scorer": digest([scorer.name, degradation.name, length]),
    }
    plan = Search(procedure, 1 if direction == "promote" else -1, limit, effort)
    job = [identity | {"model": None, "tokenizer": tokenizer.chat_template}, list(methods), repr(plan), width]
    team = team_for(model, lambda: job, distributed)
    with borrowed(model), tqdm(desc="Searching", unit="trial", leave=False, disable=team.hides(progress)) as bar:
        runner = _Runner(
            Bench(model, tokenizer, [], length), steering, jobs, Journal(journal, identity, team), width, bar
        )
        runner.check_grades(["score", "degradation"] if procedure == "bounded" else ["score"])
        singles = [plan.one_space(space, steering.accuracy[space].numel()) for space in spaces]
        found: dict[Any, Found | None] = dict(zip(((s,) for s in spaces), runner.run(together(singles)), strict=True))
        if "disco-qv" in methods:
            found["q", "v"] = runner.run(plan.joint(found["q",], found["v",]))

    about = {"direction": direction, "scorer": scorer.name, "quick": quick}
    about |= {"degradation_limit": limit if procedure == "bounded" else None}
    seen = sorted({*steering.provenance.get("seen", ()), *marks(pairs)})
    results = {}
    for method in methods:
        best, trials = found[METHODS[method]], runner.trials(METHODS[method])
        if best is None:
            warnings.warn(f"{method} has no strength within the degradation limit, so its strength is 0", stacklevel=2)
        setting = Setting() if best is None else best.setting
        summary = {"method": method, **about, "validation_score": runner.values["score", setting].mean}
        results[method] = dataclasses.replace(
            steering.top(**dict(setting.heads)),
            strengths=dict(setting.strengths) or dict.fromkeys(METHODS[method], 0.0),
            provenance=steering.provenance | {"seen": seen, "search": summary, "trials": trials},
        )
    if ungraded := sum(runner.values[each].ungraded for each in runner.used):
        warnings.warn(f"{ungraded} grades could not be read, and were left out of their trials' means", stacklevel=2)
    return results


class _Runner:
    """Makes the measurements that procedures ask for."""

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
        for name, (scorer, pairs) in self._jobs.items():
            now, later = ([s for n, s in each if n == name and (n, s) not in self.values] for each in (needed, likely))
            # Rows that the last batch has to spare go to what will probably be asked for next.
            settings = list(dict.fromkeys(now + later))[: -(-len(set(now)) // self._width) * self._width]
            for first in range(0, len(settings), self._width):
                batch = settings[first : first + self._width]
                rows = measure(
                    scorer, self._bench.of([self._candidate(setting) for setting in batch]), pairs, self._journal.team
                )
                self._journal.add(
                    {(name, s): Value(mean(r), len(pairs) - len(r)) for s, r in zip(batch, rows, strict=True)}
                )
                self._bar.update(len(batch))
        self.used |= dict.fromkeys(needed)
        return [self.values[each].mean for each in needed]

    def _candidate(self, setting: Setting) -> Steering | None:
        if setting not in self._candidates:
            if len(self._candidates) > 256:  # each holds its vectors
                self._candidates = {Setting(): None}
                self._bench.forget_steered_answers()
            heads = dict(setting.heads)
            self._candidates[setting] = self._steering.only(*heads).top(**heads).at(**dict(setting.strengths))
        return self._candidates[setting]

    def trials(self, spaces: Sequence[str]) -> list[dict[str, Any]]:
        """Those that steered no other space."""
        names = {spaces: method for method, spaces in METHODS.items()} | {(): "unsteered"}
        trials: dict[Setting, dict[str, Any]] = {}
        for name, setting in self.used:
            heads, value = dict(setting.heads), self.values[name, setting]
            if set(heads) <= set(spaces):
                blank = {"method": names[tuple(heads)], "heads": heads, "strengths": dict(setting.strengths)}
                trial = trials.setdefault(setting, blank | {"score": None, "degradation": None, "ungraded": 0})
                trial |= {name: value.mean, "ungraded": trial["ungraded"] + value.ungraded}
        return list(trials.values())

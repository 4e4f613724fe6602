"""``search``: finds the heads and strengths that work best, by running the procedures on a model."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from ..data import Pair
from ..models.families import find_decoder, geometry_of
from ..models.patching import borrowed
from ..progress import progress_bar
from ..steering import Steering
from .bench import Bench
from .examples import as_pairs, digest, marks, model_digest, pairs_digest, tensors_digest, tokenizer_digest
from .journal import Journal
from .methods import METHODS, PAPER_METHODS, spaces_of
from .procedures import FULL, QUICK, Found, Search, Setting, together
from .ranks import team_for
from .scorers import Disfluency, Preference, Scorer
from .trials import Trials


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
    with borrowed(model), progress_bar("Searching", "trial", team.shows(progress)) as bar:
        runner = Trials(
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

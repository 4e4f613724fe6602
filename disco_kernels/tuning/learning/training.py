"""``learn``: its arguments, its loop and its result."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...counts import checked_count
from ...data import Pair, Pairs
from ...data.texts import Texts
from ...models.decoder import Model, find_causal_lm, find_decoder
from ...patch.activations import heads_in_model
from ...patch.patching import reach
from ...patch.steer import unsteered
from ...progress import progress_bar
from ...runtime.identity import digest, identify
from ...steering import Steering
from ...steering.spaces import checked_spaces
from ..drift import Drift
from ..examples import as_pairs
from ..identity import marks, origin, was_seen
from ..ranks import team_for
from ..scorers import Bench
from . import step_sizes
from .checkpoint import Checkpoint
from .descent import Descent, Limits
from .objective import Objective
from .plan import Plan, tokens_digest
from .validation import Validation

_VALIDATION_PAIRS = (64, 512)  # the bounds on how many are scored; between them, half as many as there are to train on
_UNRELATED_EXAMPLES = 128  # whose unsteered states are kept


@torch.inference_mode(False)
@torch.enable_grad()
def learn(
    model: Model,
    tokenizer: Any,
    pairs: Iterable[Pair],
    *,
    validation: Iterable[Pair] | None = None,
    max_drift: float = 0.25,
    spaces: Sequence[str] = ("q", "v"),
    heads: int | Mapping[str, int] | None = None,
    drift_texts: Texts | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    template_arguments: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    distributed: bool | None = None,
) -> Steering:
    """Offsets, trained by gradient, that make the model prefer each pair's positive answer.

    The result stores a strength of 1 for each space, and negative strengths suppress the concept. The model is run
    in evaluation mode, apart from any ``steer`` block around the call, and is left as it was.

    Args:
        pairs: The examples to train on.
        validation: Held-out pairs, which choose the result and end the training. By default a quarter of ``pairs``.
        max_drift: The most that the result may drift from the unsteered model on unrelated text: KL, in nats a token.
        spaces: The spaces to steer.
        heads: The most heads to steer, in all or by space, such as ``{"q": 20, "v": 8}``. A space with no heads has
            one for each layer.
        drift_texts: Your own unrelated texts, in place of the built-in everyday questions.
        max_steps: The most steps. By default it follows the number of pairs.
        seed: Decides the order of the examples, and which are held out.
        checkpoint: A file that is kept up to date, from which the same call resumes.
        template_arguments, distributed: As for ``estimate``.
        progress: Whether to show a progress bar. By default there is one on a terminal.
    """
    spaces, max_drift, seed = checked_spaces(spaces), _checked_drift(max_drift), checked_count("seed", seed, 0)
    training, held_out = _training_and_validation(pairs, validation, seed)
    scored = held_out.sample(min(max(len(training) // 2, _VALIDATION_PAIRS[0]), _VALIDATION_PAIRS[1]), seed)
    find_causal_lm(model)  # raises if there is no unembedding
    if any(weight.is_inference() for weight in model.parameters()):
        raise ValueError("the model was made under torch.inference_mode(), so no gradient can pass through it")
    bench = Bench(model, tokenizer, [], 0, template_arguments=template_arguments)
    seen = marks(bench.prompter, training)
    if repeated := sum(was_seen(bench.prompter, pair, seen) for pair in scored):
        warnings.warn(f"{repeated} validation pairs are also trained on, so their score will flatter", stacklevel=4)
    plan = Plan(model, bench.prompter, training, max_steps, seed)
    drift = Drift(model, tokenizer, drift_texts, template_arguments=bench.template_arguments)
    unrelated, dtype = drift.training[:_UNRELATED_EXAMPLES], str(model.dtype).removeprefix("torch.")

    with unsteered(model) as state:
        reach(model, spaces)
        masks = {space: heads_in_model(find_decoder(model), space) for space in spaces}
        limits = _limits(heads, masks)
        about = {
            "pairs": tokens_digest(model, bench.prompter, training),
            "validation": tokens_digest(model, bench.prompter, scored),
            "drift_texts": digest([drift.digest, unrelated]),
            "heads": [[list(group), count] for group, count in limits.items()],
        } | {"spaces": spaces, "max_drift": max_drift, "max_steps": plan.steps, "seed": seed, "dtype": dtype}
        team = team_for(model, lambda: ["learn", about, checkpoint is None], distributed)
        descent = Descent(state.geometry, masks, limits, plan.round, max_drift)
        rounds = Validation(bench, scored, drift, max_drift, team)
        saved = None if checkpoint is None else Checkpoint(Path(checkpoint), identify(model, run=True), about, team)
        if saved:
            saved.resume(descent, rounds)
        with progress_bar("Learning", "step", team.shows(progress), total=plan.steps, initial=descent.steps) as bar:
            objective = Objective(model, unrelated, team)
            if not descent.steps:
                descent.units, descent.rates = step_sizes.measure(model, objective, masks, max_drift, team)
            try:
                _train(plan, objective, descent, rounds, saved, bar)
            except KeyboardInterrupt:
                if saved:
                    saved.save()
                raise
            before = rounds.scores(None)

    chosen = rounds.chosen
    if chosen["smoothed"] <= before["smoothed"]:
        warnings.warn(
            f"learning did not improve the validation pairs' preference, which is {before['score']:.2f} unsteered "
            f"and {chosen['score']:.2f} steered; try more pairs, or a larger max_drift",
            stacklevel=4,
        )
    settings = {"max_drift": max_drift, "seed": seed, "steps": descent.steps, "chosen_step": chosen["step"]}
    outcome = {"drift": chosen["drift"], "validation_score": chosen["score"], "unsteered_score": before["score"]}
    return Steering(
        rounds.best,
        descent.masks,
        strengths=dict.fromkeys(spaces, 1.0),
        **origin(model),
        geometry=state.geometry,
        provenance={
            "method": "learned by gradient",
            "pairs": len(training),
            "validation_pairs": len(scored),
            "learning": settings | outcome,
            "rounds": rounds.rounds,
            "dtype": dtype,
            "template_arguments": bench.prompter.arguments,
            "seen": sorted(seen | marks(bench.prompter, held_out)),
        },
    )


def _train(
    plan: Plan, objective: Objective, descent: Descent, rounds: Validation, saved: Checkpoint | None, bar: Any
) -> None:
    while descent.steps < plan.steps and not rounds.has_stalled:
        batch = plan.batch(descent.steps, len(objective.unrelated))
        gradients, loss, drift = objective.gradients(descent.offsets(), descent.first_layer, batch, descent.penalty)
        descent.update(gradients, drift)
        if validates := plan.validates_after(descent.steps):
            rounds.add(descent.steps, descent.offsets(averaged=True))
        if saved:
            saved.note(descent, rounds, urgent=validates)
        score = {"validation": f"{rounds.chosen['score']:.2f}"} if rounds.rounds else {}
        bar.set_postfix(loss=f"{loss:.2f}", drift=f"{drift:.2g}", **score, refresh=False)
        bar.update()


def _checked_drift(max_drift: Any) -> float:
    if not isinstance(max_drift, Real):
        raise TypeError(f"max_drift must be a number, not {max_drift!r:.80}")
    if not 0 < float(max_drift) < math.inf:
        raise ValueError(f"max_drift must be positive and finite, not {max_drift}")
    return float(max_drift)


def _training_and_validation(
    pairs: Iterable[Pair], validation: Iterable[Pair] | None, seed: int
) -> tuple[Pairs, Pairs]:
    given = as_pairs(pairs, "training")
    parts = given.split(0.75, seed) if validation is None else (given, as_pairs(validation, "validation"))
    for role, part in zip(("training", "validation"), parts, strict=True):
        if not any(pair.positive != pair.negative for pair in part):
            raise ValueError(
                f"learn needs {role} prompts that each have a positive answer and a different negative one; "
                "estimate also takes examples that are not paired"
            )
    paired = sum(len(side) for index in range(len(given)) for side in given.answers(index))
    if lone := len(given.positives) + len(given.negatives) - paired:
        warnings.warn(f"{lone} examples have no answer of the other class, and are not trained on", stacklevel=5)
    return parts


def _limits(heads: int | Mapping[str, int] | None, masks: Mapping[str, Tensor]) -> Limits:
    if heads is None:
        return {}
    limits: Limits = (
        {(space,): n for space, n in heads.items()} if isinstance(heads, Mapping) else {tuple(masks): heads}
    )
    for spaces, count in limits.items():
        if not set(spaces) <= set(masks):
            raise ValueError(f"heads names the space {spaces[0]!r}, but spaces has only {', '.join(masks)}")
        limits[spaces] = checked_count("heads", count, 1)
        if limits[spaces] > (present := sum(int(masks[space].sum()) for space in spaces)):
            raise ValueError(f"cannot keep {count} heads of {', '.join(spaces)}: the model has {present}")
    return limits

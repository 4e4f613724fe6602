"""Mean-difference vectors, and how well each head's vector separates held-out examples."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..data import Pair
from ..data.prompts import Example
from ..models.patching import borrowed
from ..models.steer import entered
from ..runtime.scoring import last_token_activations
from ..steering import Steering
from ..steering.spaces import check_space
from .examples import encode_pairs


def estimate(
    model: Any,
    tokenizer: Any,
    pairs: Iterable[Pair],
    *,
    validation: Iterable[Pair] | None = None,
    spaces: Sequence[str] = ("q", "v"),
) -> Steering:
    """The mean of the positive answers' activations minus the negative answers', read at each answer's last token.

    The model is read unsteered and in evaluation mode, and is left as it was.

    Args:
        model: A LLaMA or Gemma 2 model from Transformers.
        tokenizer: Its tokenizer. Prompts go through its chat template, if it has one.
        pairs: The examples to average.
        validation: Held-out examples. With them, each head gets the accuracy of the classifier that picks the nearer
            class mean, which ``Steering.top`` ranks by.
        spaces: The spaces to read.
    """
    spaces = [spaces] if isinstance(spaces, str) else list(dict.fromkeys(spaces))
    if not spaces:
        raise ValueError("spaces is empty; name at least one")
    for space in spaces:
        check_space(space)
    with borrowed(model) as state, entered(state, None):
        training = encode_pairs(model, tokenizer, pairs, "training")
        held_out = [] if validation is None else encode_pairs(model, tokenizer, validation, "validation")
        with tqdm(total=len(training) + len(held_out), desc="Estimating", delay=2, leave=False, disable=None) as bar:
            means = _class_means(_read(model, training, spaces, bar), len(training) // 2)
            accuracy = _accuracy(_read(model, held_out, spaces, bar), means, len(held_out)) if held_out else {}
    with torch.inference_mode(False):
        return Steering(
            {space: (positive - negative).cpu() for space, (positive, negative) in means.items()},
            accuracy=accuracy,
            model_name=model.config.name_or_path or None,
            geometry=state.geometry,
            provenance={
                "method": "mean difference at the answer's last token",
                "training_pairs": len(training) // 2,
                "validation_pairs": len(held_out) // 2,
                "dtype": str(model.dtype).removeprefix("torch."),
            },
        )


Readings = Iterator[tuple[str, Tensor, Tensor]]


def _read(model: Any, examples: Sequence[Example], spaces: Sequence[str], bar: Any) -> Readings:
    """Yields a space, some examples' activations in it, and which of those examples are positive."""
    for indices, by_space in last_token_activations(model, [example.tokens for example in examples], spaces):
        for space, activations in by_space.items():
            if not activations.isfinite().all():
                index = indices[int((~activations.isfinite()).nonzero()[0, 0])]
                raise ValueError(
                    f"the model's {space!r} activations for pair {index // 2} are not finite in {model.dtype}"
                )
            yield space, activations, torch.tensor(indices, device=activations.device) % 2 == 0
        bar.update(len(indices))


def _class_means(readings: Readings, count: int) -> dict[str, Tensor]:
    """For each space, ``[2, layers, heads, width]``: the positive mean, then the negative one."""
    sums: dict[str, Tensor] = {}
    for space, activations, positive in readings:
        # Summed as float64 on the host: the two means can agree in all but their last digits.
        batch = torch.stack([activations[positive].sum(0), activations[~positive].sum(0)]).cpu().double()
        sums[space] = sums[space] + batch if space in sums else batch
    return {space: total / count for space, total in sums.items()}


def _accuracy(readings: Readings, means: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    right: dict[str, Tensor] = {}
    for space, activations, positive in readings:
        direction, middle = (means[space][0] - means[space][1]).float(), means[space].mean(0).float()
        side = ((activations - middle.to(activations.device)) * direction.to(activations.device)).sum(-1) > 0
        right[space] = (side == positive[:, None, None]).sum(0).cpu() + right.get(space, 0)
    return {space: total / count for space, total in right.items()}

"""Unless ``--model`` names another, a command runs a steering only on the model that it was made for."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .shared import load_model

if TYPE_CHECKING:
    from ..models.identity import Identity
    from ..steering import Steering


def model_name(options: argparse.Namespace, steerings: Sequence[Steering]) -> str:
    if options.model:
        return str(options.model)
    names = [each.model_name for each in steerings]
    if not all(names):
        raise ValueError("the steering does not say which model it is for: pass --model")
    if any(each.model_name != names[0] and not each.model_identity for each in steerings):
        raise ValueError(f"the steerings were made for different models, {names}: pass --model")
    return str(names[0])


def check_model(options: argparse.Namespace, steerings: Sequence[Steering], identify: Callable[[], Identity]) -> None:
    """A name is not enough: a folder can be overwritten, and a model can be changed after it is loaded."""
    from ..models.identity import difference

    recorded = [] if options.model else [each.model_identity for each in steerings if each.model_identity]
    present = identify() if recorded else {}
    for identity in recorded:
        try:
            how = difference(identity, present)
        except (AttributeError, LookupError) as error:
            raise ValueError("the steering's record of its model is damaged: pass --model") from error
        if how:
            raise ValueError(
                f"{model_name(options, steerings)} is not the model that the steering was made for: {how}. "
                "Pass --model to name the right one, or to use this one all the same"
            )


def load_own_model(options: argparse.Namespace, steerings: Sequence[Steering]) -> tuple[Any, Any]:
    from ..models.identity import identify

    model, tokenizer = load_model(options, model_name(options, steerings))
    check_model(options, steerings, lambda: identify(model))
    return model, tokenizer

"""DISCO steering for language models, fused into Triton and CUDA kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import ops
    from .data import Pair
    from .models import patch, steer, unpatch
    from .runtime import answer_log_probabilities, generate, last_token_activations
    from .steering import Steering
    from .tuning import estimate

__all__ = [
    "Pair",
    "Steering",
    "answer_log_probabilities",
    "estimate",
    "generate",
    "last_token_activations",
    "ops",
    "patch",
    "steer",
    "unpatch",
]

# Loaded on first use: Transformers takes seconds to import, and the ops and `--help` do not need it.
_HOMES = {
    "Pair": "data",
    "Steering": "steering",
    "estimate": "tuning",
    "answer_log_probabilities": "runtime",
    "generate": "runtime",
    "last_token_activations": "runtime",
    "patch": "models",
    "steer": "models",
    "unpatch": "models",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f".{_HOMES.get(name, name)}", __name__)
    globals()[name] = value = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

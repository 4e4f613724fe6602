"""``generate``: ``model.generate``'s arguments and result, from a loop that runs at the speed of memory."""

from typing import Any

from ..models.families import outer_modules
from ..models.patching import borrowed
from ..models.steer import generating
from .acceleration import Call, accelerated
from .drop_in import check_prompts, own_generate
from .request import Options


def generate(
    model: Any, *args: Any, max_cache_bytes: int | None = None, progress: bool | None = None, **kwargs: Any
) -> Any:
    """Generates as ``model.generate`` does, under the ``steer`` block around the call, for any number of rows.

    Greedy and sampled decoding run on CUDA graphs and a paged cache. Anything else goes to ``model.generate``, and
    the logger ``disco_kernels`` says why at level INFO.

    Args:
        model: A model of a supported family. It is patched for the call if need be.
        *args, **kwargs: As for ``model.generate``.
        max_cache_bytes: The most that the KV cache may take. By default it is sized from the free memory.
        progress: Whether to show a progress bar. By default one appears on a terminal after two seconds.
    """
    with borrowed(model) as state, generating(state, state.block):
        check_prompts(state.block, args, kwargs)
        call = Call({module: own_generate(module) for module in outer_modules(model)}, model.generate, args, kwargs)
        return accelerated(model, call, Options(cache_bytes=max_cache_bytes, progress=progress))

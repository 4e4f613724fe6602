"""What ``model.generate`` is inside a ``steer`` block."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin

from ..models.block import Block
from ..models.families import outer_modules
from ..models.patching import LOCK
from ..models.state import PatchState
from ..models.steer import generating
from .acceleration import Call, accelerated
from .request import Options

# For each open block that accelerates, the model as `steer` got it, with any adapter around it.
_ACCELERATED: dict[Block, nn.Module] = {}


@contextlib.contextmanager
def wrapping_generate(model: nn.Module, state: PatchState, block: Block, accelerate: bool) -> Iterator[None]:
    """Nested blocks share one wrapper, which obeys whichever of them is in place when it is called."""
    with LOCK:
        generators: list[Any] = [module for module in outer_modules(model) if isinstance(module, GenerationMixin)]
        for module in generators:
            if not _is_wrapper(module.generate):
                wrapper = functools.partial(_generate, module, own_generate(module), state)
                wrapper.__dict__.update(__name__="generate", __wrapped__=type(module).generate)
                module.generate = wrapper
        if accelerate:
            _ACCELERATED[block] = model
    try:
        yield
    finally:
        with LOCK:
            _ACCELERATED.pop(block, None)
            for module in generators if len(state.entries) == 1 else []:
                if _is_wrapper(module.generate):
                    previous = own_generate(module)
                    del module.generate
                    module.__dict__.update({} if previous is None else {"generate": previous})


def own_generate(module: nn.Module) -> Callable[..., Any] | None:
    """The ``generate`` that the user or another library has set on this instance."""
    found: Any = module.__dict__.get("generate")
    return found.args[1] if _is_wrapper(found) else found


def _is_wrapper(generate: Any) -> bool:
    return getattr(generate, "func", None) is _generate


def _generate(module: Any, previous: Callable[..., Any] | None, state: PatchState, /, *args: Any, **kwargs: Any) -> Any:
    generate = previous or functools.partial(type(module).generate, module)
    if (block := state.block) is None:
        return generate(*args, **kwargs)
    check_prompts(block, args, kwargs)
    with generating(block):
        if (model := _ACCELERATED.get(block)) is None:
            return generate(*args, **kwargs)
        return accelerated(model, Call({module: previous}, generate, args, kwargs), Options(drop_in=True))


def check_prompts(block: Block | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Checks the number of prompts while it is still known: beams and return sequences then repeat each row."""
    candidates = (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    prompts = next((candidate for candidate in candidates if isinstance(candidate, Tensor)), None)
    if block is not None and prompts is not None:
        block.check_batch(len(prompts), repeats=False)

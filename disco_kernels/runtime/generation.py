"""``generate``: ``model.generate``'s arguments and result, from a loop that runs at the speed of memory."""

import logging
from typing import Any

import torch
from torch import Tensor

from ..models.packable import packing_obstacle
from ..models.packed import PackedDecoder
from ..models.patching import borrowed
from ..models.steer import generating
from ..progress import progress_bar
from .decode_step import decode_step_for
from .request import NotAccelerated, read_request
from .scheduler import Scheduler

_LOG = logging.getLogger(__name__)
_POSITIONAL = ("inputs", "generation_config", "logits_processor", "stopping_criteria")


@torch.no_grad()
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
    with borrowed(model) as state, generating(state.block):
        try:
            if len(args) > len(_POSITIONAL) or set(_POSITIONAL[: len(args)]) & set(kwargs):
                raise NotAccelerated("of its positional arguments")
            if reason := packing_obstacle(model):
                raise NotAccelerated(f"of the model: {reason}")
            return _accelerated(model, dict(zip(_POSITIONAL, args, strict=False)) | kwargs, max_cache_bytes, progress)
        except NotAccelerated as reason:
            _LOG.info("this call goes to model.generate because %s", reason)
            if max_cache_bytes is not None:
                raise ValueError(
                    f"max_cache_bytes cannot be kept: this call needs model.generate because {reason}"
                ) from None
        return model.generate(*args, **kwargs)


def _accelerated(model: Any, arguments: dict[str, Any], cache_bytes: int | None, progress: bool | None) -> Tensor:
    decoder, streamer = PackedDecoder(model), arguments.pop("streamer", None)
    request = read_request(decoder.model, arguments)
    with decode_step_for(decoder) as step:
        scheduler = Scheduler(decoder, step, request, cache_bytes)
        if streamer is not None:
            streamer.put(request.input_ids.cpu())
        total = len(request.lengths) * request.max_new_tokens
        shown = False if progress is None and streamer is not None else progress
        with progress_bar("Generating", "token", shown, total=total) as bar:
            result = scheduler.run(streamer, bar.update)
    if streamer is not None:
        streamer.end()
    return result

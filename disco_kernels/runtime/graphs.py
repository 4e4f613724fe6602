"""Whether a model's decode step can be recorded once and replayed: as a CUDA graph, or on a CPU as one native call."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..kernels.capture import CaptureFailed
from ..models.decoder import attentions_of
from ..models.families import Family
from ..models.stock import forward_of, is_original
from ..ops.choice import route
from ..ops.library import is_observed
from ..ops.verdicts import Verdict, in_brief, is_lasting, is_momentary, verdicts_of
from ..patch.obstacles import Obstacle, warn_once
from .packed_decoder import PackedDecoder

_SUBJECT = "CUDA graph of the decode step"
_MERGE = "Merge adapters into the weights (merge_and_unload), and load the model unquantised."


def uses_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def graph_obstacle(decoder: PackedDecoder) -> Obstacle | None:
    on_gpu = uses_graphs(decoder.device)
    found = _in_family(decoder.family, on_gpu) or (_unknown_state(decoder) if on_gpu else _called_module(decoder))
    if found is None and on_gpu:
        return _failed_capture(decoder)
    return found and Obstacle("CUDA graphs" if on_gpu else "decoding in one native call", *found)


def condemn(decoder: PackedDecoder, error: CaptureFailed) -> None:
    """Remembers that this kind of model cannot be captured on this card, unless the trouble will pass."""
    if not is_momentary(error):
        failure = str(error) if error.__cause__ is None else f"{error} ({in_brief(error)})"
        verdicts_of(decoder.device).keep(_question(decoder)._replace(failure=failure, lasting=is_lasting(error)))
        warn_once(decoder.decoder, [_failed_capture(decoder)])


def _failed_capture(decoder: PackedDecoder) -> Obstacle | None:
    verdicts = verdicts_of(decoder.device)
    if not any(each.subject == _SUBJECT for each in verdicts.failures(decoder.dtype)):
        return None
    verdict = verdicts.find(_question(decoder))
    return verdict and verdicts.obstacle(verdict)


def _question(decoder: PackedDecoder) -> Verdict:
    """The key of this model's verdict. It names all modules' code, so a library's change spares the stock model."""
    parts = {part for module in decoder.decoder.modules() for part in (type(module), forward_of(module))}
    names = sorted({f"{getattr(part, '__module__', '')}.{getattr(part, '__qualname__', '')}" for part in parts})
    setting = transformers.__version__, decoder.state.backend, tuple(decoder.geometry.shape("q")), names
    return Verdict(_SUBJECT, str(decoder.dtype), repr(setting))


def _in_family(family: Family, on_gpu: bool) -> tuple[str, str] | None:
    remedy = "This kind of model always runs a step layer by layer."
    if family.experts:
        return "the choice of experts needs the host", remedy
    if family.wide_norms:
        return "the model norms its queries and keys over all heads at once", remedy
    if family.residual_scale and not on_gpu:
        return "the model scales what its layers add to the residual stream", remedy
    return None


def _unknown_state(decoder: PackedDecoder) -> tuple[str, str] | None:
    """Why a CUDA graph is unsafe, and a remedy. It freezes whatever a module reads, so all code must be known."""
    family, probe = decoder.family, _empty(decoder, decoder.geometry.head_dim)
    for name, module in decoder.decoder.named_modules():
        kind, forward = type(module), forward_of(module)
        probed = family.can_stand_in_for(module) or forward is not kind.forward
        if not (probed or forward is nn.Module.forward or is_original(kind, forward)):
            return f"{name!r} is a {kind.__module__}.{kind.__name__}, whose state cannot be seen", _MERGE
        tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if any(tensor is not None and type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors):
            return f"the weights of {name!r} are not ordinary tensors", _MERGE
    if decoder.geometry.head_dim % 8:  # the offset tables would not be aligned
        return "the model's head size is not a multiple of 8", "This kind of model always runs without them."
    head_norms = [n for a in attentions_of(decoder.decoder) if family.head_norms for n in (a.q_norm, a.k_norm)]
    if not all(
        decoder.layer_ops.norm(norm, probe) for norm in head_norms
    ):  # only our kernel finds the cache by address
        return "the norms on q and k are of another class or dtype", "Load the model without that change."
    return None


def _called_module(decoder: PackedDecoder) -> tuple[str, str] | None:
    """Why a step cannot be recorded on a CPU, and a remedy. That needs a kernel of ours for every module."""
    layer_ops, family = decoder.layer_ops, decoder.family
    modules: list[Any] = [*decoder.decoder.layers.named_modules(prefix="layers"), ("norm", decoder.decoder.norm)]
    for name, module in modules:
        kind = type(module)
        if kind is nn.Linear:
            fits = layer_ops.weights((module,), _empty(decoder, module.in_features)) and module.weight.stride(1) == 1
        elif kind is family.norm:
            fits = layer_ops.norm(module, _empty(decoder, len(module.weight)))
        elif kind is nn.Dropout:  # the family's description requires it to be 0
            fits = True
        elif kind is family.mlp:
            fits = layer_ops.activation(module)
        else:
            fits = family.can_stand_in_for(module) or isinstance(
                module, (family.layer, family.attention, nn.ModuleList)
            )
        if not fits:
            return f"there is no kernel for {name!r}, a {kind.__module__}.{kind.__name__} as it is set up here", _MERGE
    return None


def runs_on_cpu_kernels(decoder: PackedDecoder, rows: int) -> bool:
    """Whether no op of a decode step of that many rows would go to PyTorch or oneDNN."""
    widest = max(decoder.model.config.intermediate_size, decoder.geometry.heads * decoder.geometry.head_dim)
    shape = {"rows": rows, "width": max(widest, decoder.geometry.hidden), "head_dim": decoder.geometry.head_dim}
    keys = (decoder.model.config.max_position_embeddings + 64).bit_length()
    like, backend = _empty(decoder, 1), decoder.state.backend
    routes = [route(op, backend, like, **shape) for op in ("linear", "epilogue", "head_norm", "norm", "gate", "offset")]
    routes.append(route("paged_attention", backend, like, head_dim=decoder.geometry.head_dim, key_bits=keys))
    return not is_observed(like) and set(routes) == {"numba"}


def graph_key(decoder: PackedDecoder) -> tuple[Any, ...]:
    """All that a CUDA graph of this model would freeze."""
    modules, tensors = list(decoder.decoder.modules()), [*decoder.decoder.parameters(), *decoder.decoder.buffers()]
    settings = [(type(m), [v for v in vars(m).values() if type(v) in (int, float)]) for m in modules]
    settings.append((type(decoder.decoder), [attention.scoring() for attention in attentions_of(decoder.decoder)]))
    return decoder.state.backend, settings, [(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]


def _empty(decoder: PackedDecoder, width: int) -> Tensor:
    return torch.empty(0, width, device=decoder.device, dtype=decoder.dtype)

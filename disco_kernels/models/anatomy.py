"""The sizes of any decoder, and where its spaces are when it has no fused description."""

from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import nn
from transformers import PreTrainedModel

from ..steering import SPACES, Geometry
from .decoder import Decoder, find_decoder, layers_of, outer_modules, submodule, user_names
from .families import described_family
from .sites import NAMES, LayerSites, Site
from .tracing import TOKENS, close, trace

_NOT_ATTENTION = ("linear", "mamba", "conv")  # in `layer_types`; such a layer may still have a q_proj


@dataclass(frozen=True)
class Anatomy:
    """A decoder's sizes and the site of each space. Where layers' heads differ, ``geometry`` has the largest."""

    geometry: Geometry
    sites: dict[str, list[Site | None]]  # by space and layer; None where a layer lacks the space
    unreachable: dict[str, str]  # the other spaces, with the reason
    causal: bool  # whether no token sees a later one

    def require(self, spaces: Iterable[str]) -> None:
        for space in spaces:
            if space in self.unreachable:
                raise ValueError(f"{space!r} cannot be reached in this model: {self.unreachable[space]}")


_KNOWN: WeakKeyDictionary[nn.Module, tuple[list[type], Anatomy]] = WeakKeyDictionary()


def describe[Model: nn.Module](model: Model, *, layers: str | None = None, **parts: str) -> Model:
    """Names the modules of a model that are not found by their usual names. Returns the model.

    The model then takes the general route. Its names are checked at once, by running it on a few tokens.

    Args:
        model: A Transformers model that is not patched.
        layers: The path to the list of decoder layers, from the Transformers model that directly holds them.
        **parts: Paths inside a layer, such as ``q="mixer.wq"``: to the projections ``q``, ``k``, ``v`` (or one
            ``qkv``) and ``o``, and to the ``mlp``.
    """
    if unknown := set(parts) - set(NAMES):
        raise TypeError(f"describe knows no part {min(unknown)!r}; the parts are layers, {', '.join(NAMES)}")
    holders = (each for each in outer_modules(model) if isinstance(each, PreTrainedModel) and layers)
    listed = [each for each in holders if isinstance(submodule(each, layers or ""), nn.ModuleList)]
    if layers and not listed:
        raise ValueError(f"no Transformers model inside this {type(model).__name__} has a list of layers at {layers!r}")
    decoder = listed[-1] if layers else find_decoder(model)
    if "disco_state" in vars(decoder):
        raise RuntimeError("the model is patched; describe it before dk.patch and outside any steer block")
    before = vars(decoder).get("disco_names")
    vars(decoder)["disco_names"] = {role: (path,) for role, path in (parts | {"layers": layers}).items() if path}
    try:
        for path in parts.values():
            if all(submodule(layer, path) is None for layer in layers_of(decoder)):
                raise ValueError(f"no layer has a module at {path!r}")
        _KNOWN.pop(decoder, None)
        anatomy_of(find_decoder(model))
    except BaseException:
        vars(decoder).pop("disco_names")
        vars(decoder).update({} if before is None else {"disco_names": before})
        raise
    return model


def has_description(decoder: Decoder) -> bool:
    """Whether the decoder is of a fused family, and the user has not called ``describe`` on it."""
    return described_family(decoder) is not None and "disco_names" not in vars(decoder)


def geometry_of(decoder: Decoder) -> Geometry:
    head_dim = getattr(submodule(decoder, "layers.0.self_attn"), "head_dim", None)
    if not has_description(decoder) or head_dim is None:
        return anatomy_of(decoder).geometry
    config = decoder.config
    return Geometry(
        len(decoder.layers), config.hidden_size, config.num_attention_heads, config.num_key_value_heads, head_dim
    )


def anatomy_of(decoder: Decoder) -> Anatomy:
    """The decoder's anatomy, traced once. Sites are paths, so they still hold after an adapter wraps a projection."""
    kinds = [type(layer) for layer in layers_of(decoder)]
    if (known := _KNOWN.get(decoder)) is None or known[0] != kinds:
        known = _KNOWN[decoder] = kinds, _traced(decoder)
    return known[1]


def _traced(decoder: Decoder) -> Anatomy:
    layers, name = layers_of(decoder), type(decoder).__name__
    calls, _ = trace(decoder, decoder, layers.modules())
    stream = None
    for index, layer in enumerate(layers):
        if len(calls[layer]) != 1:
            raise ValueError(f"{name} cannot be steered: a pass runs layer {index} {len(calls[layer])} times, not once")
        (call,) = calls[layer]
        if call.input is None or call.output is None or call.output.shape != call.input.shape:
            raise ValueError(f"{name} cannot be steered: layer {index} does not take and return hidden states")
        if call.output.shape[:-1] != (len(TOKENS), len(TOKENS[0])) or (index and not close(call.input, stream)):
            raise ValueError(f"{name} cannot be steered: its layers do not pass on one residual stream for each token")
        stream = call.output
    assert stream is not None

    kinds = getattr(decoder.config, "layer_types", None) or ()
    attends = [not any(word in "".join(kinds[i : i + 1]) for word in _NOT_ATTENTION) for i in range(len(layers))]
    names = NAMES | dict(user_names(decoder))
    found = [LayerSites(layer, calls, names, decoder.config, attends[i]).found for i, layer in enumerate(layers)]
    sites: dict[str, list[Site | None]] = {}
    unreachable = {}
    for space in (*SPACES, "post_attn_read"):
        column = [each.get(space) for each in found]
        if reasons := [f"in layer {index}, {each}" for index, each in enumerate(column) if isinstance(each, str)]:
            unreachable[space] = reasons[0]
        elif not any(column):
            unreachable[space] = "no layer has a module for it under a usual name; dk.describe can name one"
        else:
            sites[space] = [each if isinstance(each, Site) else None for each in column]

    def largest(field: str, *spaces: str) -> int:
        return max((getattr(site, field) for space in spaces for site in sites.get(space, ()) if site), default=0)

    heads = largest("heads", "q", "head_out"), largest("heads", "k", "v")
    geometry = Geometry(len(layers), stream.shape[-1], *heads, largest("head_dim", "q", "k", "v", "head_out"))
    return Anatomy(geometry, sites, unreachable, causal=close(stream[0, :-1], stream[1, :-1]))

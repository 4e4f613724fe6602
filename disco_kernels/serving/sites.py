"""Where each space lies in one of vLLM's models, and which of its heads a tensor-parallel rank holds.

vLLM runs a family either on layers of its own, or on Transformers' with its projections put in. Both use these names.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..steering import Geometry
from ..steering.spaces import HEAD_SPACES, QKV_SPACES


class Site(NamedTuple):
    """The first argument or result of a module inside a decoder layer.

    The layer itself is never one: when vLLM offloads a layer's weights, that layer's own hooks may run twice.
    """

    path: str
    is_input: bool = False


QKV = Site("self_attn.qkv_proj")
_SITES = dict.fromkeys(QKV_SPACES, QKV) | {
    "attn_in": Site("self_attn.qkv_proj", is_input=True),
    "head_out": Site("self_attn.o_proj", is_input=True),
    "attn_out": Site("self_attn.o_proj"),
    "mlp_in": Site("mlp", is_input=True),
    "mlp_out": Site("mlp"),
    # Adding to the stream equals adding to what is about to join it.
    "post_attn": Site("self_attn.o_proj"),
    "residual": Site("mlp"),
}
_POST_NORMS = {"post_attn": Site("post_attention_layernorm"), "residual": Site("post_feedforward_layernorm")}


class Shard(NamedTuple):
    geometry: Geometry
    rank: int = 0
    ranks: int = 1

    def own(self, space: str, offsets: Tensor) -> Tensor:
        """This rank's columns of ``[layers, heads, width]``. With fewer KV heads than ranks, several hold each."""
        heads = offsets.shape[1]
        first, count = (
            (self.rank * heads // self.ranks, max(1, heads // self.ranks)) if space in HEAD_SPACES else (0, 1)
        )
        return offsets[:, first : first + count].flatten(1)


def layers_of(model: Any) -> dict[int, Any]:
    """The layers that this pipeline-parallel rank runs, by their number in the whole model."""
    return {index: layer for index, layer in enumerate(model.model.layers) if hasattr(layer, "self_attn")}


def final_norm_of(model: Any) -> Tensor | None:
    return getattr(model.model.norm, "weight", None)  # only the last pipeline-parallel rank has it


def by_site(layer: nn.Module, offsets: Mapping[str, Tensor], shard: Shard) -> dict[Site, Tensor]:
    """A steering's offsets as ``[layers, columns]`` for each site, in a model whose layers are like ``layer``."""
    own = {space: shard.own(space, each) for space, each in offsets.items()}
    found: dict[Site, Tensor] = {}
    if own.keys() & QKV_SPACES:
        zeros = {
            space: shard.own(space, torch.zeros(shard.geometry.shape(space), device="cpu")) for space in QKV_SPACES
        }
        found[QKV] = torch.cat([own.pop(space, zeros[space]) for space in QKV_SPACES], 1)
    sites = _SITES | (_POST_NORMS if hasattr(layer, _POST_NORMS["residual"].path) else {})  # Gemma 2 and 3
    for space, columns in own.items():
        if (site := sites[space]).path == "mlp" and hasattr(layer, "block_sparse_moe"):  # Mixtral
            site = site._replace(path="block_sparse_moe")
        found[site] = found.get(site, 0) + columns
    return found


def module_at(layer: nn.Module, site: Site, columns: int) -> nn.Module:
    """The site's module. It raises if the layer is not laid out as the offsets are."""
    try:
        module = layer.get_submodule(site.path)
    except AttributeError as error:
        raise ValueError(f"disco_kernels cannot steer vLLM's {type(layer).__name__}: {error}") from error
    if site == QKV:
        found = getattr(module, "base_layer", module).output_size_per_partition  # LoRA wraps the projection
        if found != columns:
            raise ValueError(f"vLLM's qkv_proj has {found} columns on this rank, and the steerings have {columns}")
        if not getattr(getattr(layer.self_attn, "rotary_emb", None), "is_neox_style", True):
            raise ValueError("vLLM runs this checkpoint with its q and k columns in another order than Transformers'")
    return module

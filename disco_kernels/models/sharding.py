"""Transformers' tensor parallelism: each rank holds some of a layer's heads, as the rows of its projections."""

from typing import Any

import torch
from torch import Tensor, nn

from ..compat import has_device_mesh
from .decoder import Decoder
from .families import family_of


def is_sharded(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


def works_in_lockstep(model: nn.Module) -> bool:
    """Whether every rank takes part in each forward pass, as under tensor or pipeline parallelism and FSDP."""
    wrapped = any("FullyShardedDataParallel" in type(module).__name__ for module in model.modules())
    return wrapped or has_device_mesh(model) or any(map(is_sharded, model.parameters()))


@torch.no_grad()
def head_mesh(decoder: Decoder) -> Any:
    """The ranks among which attention's heads are divided, or None if this rank computes them all."""
    first, config = decoder.layers[0], decoder.config
    projection, _ = family_of(decoder).projection(first.self_attn, "q")
    weights = [weight for weight in projection.parameters() if is_sharded(weight)]
    if not weights:
        return None
    # A plan may gather the projections again, which only their outputs show.
    x = local(first.post_attention_layernorm.weight).new_zeros(1, 1, config.hidden_size)
    if projection(x).shape[-1] >= config.num_attention_heads * first.self_attn.head_dim:
        return None
    mesh: Any = weights[0].device_mesh
    mesh = mesh if mesh.ndim == 1 else mesh["tp"]
    if config.num_key_value_heads % mesh.size():
        raise ValueError(f"{mesh.size()} ranks cannot share the model's {config.num_key_value_heads} KV heads evenly")
    return mesh


def own_heads(tensor: Tensor, mesh: Any, dim: int) -> Tensor:
    """This rank's part of a tensor that all ranks hold. A gradient comes back whole."""
    if mesh is None:
        return tensor
    if not tensor.requires_grad:
        return tensor.chunk(mesh.size(), dim)[mesh.get_local_rank()]
    from torch.distributed.tensor import DTensor, Replicate, Shard

    return DTensor.from_local(tensor, mesh, [Replicate()]).redistribute(placements=[Shard(dim)]).to_local()


def all_heads(tensor: Tensor, mesh: Any, dim: int) -> Tensor:
    """Every rank's part, side by side."""
    if mesh is None:
        return tensor
    parts = [torch.empty_like(tensor := tensor.contiguous()) for _ in range(mesh.size())]
    torch.distributed.all_gather(parts, tensor, mesh.get_group())
    return torch.cat(parts, dim)

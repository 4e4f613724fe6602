"""Where each space lies in one layer of an unknown model. Names suggest a module, and a traced pass confirms it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .decoder import submodule
from .tracing import TOKENS, Call, close

# For each part of a layer, the names that Transformers' models give it.
NAMES = {
    "q": ("q_proj", "query", "q_b_proj"),
    "k": ("k_proj", "key"),
    "v": ("v_proj", "value"),
    "qkv": ("qkv_proj", "c_attn", "query_key_value", "Wqkv"),
    "o": ("o_proj", "out_proj", "c_proj", "dense"),
    "mlp": ("mlp", "feed_forward", "ffn", "block_sparse_moe", "mlp_block"),
}
_SECOND_MLPS = ("experts", "shared_mlp", "residual_mlp", "shared_expert", "shared_experts")
_HEAD_DIMS = ("qk_head_dim", "head_dim", "head_size", "attention_head_size")
_BATCH = len(TOKENS), len(TOKENS[0])


class Site(NamedTuple):
    """A space is some columns of the input or the output of one of a layer's modules."""

    path: str  # of the module; the empty path is the layer itself
    is_input: bool
    width: int  # of that whole tensor
    heads: int
    head_dim: int
    columns: Tensor | None = None  # those that hold the space; None is all
    gain: float = 1.0  # by which the model multiplies the tensor on its way to the space


# A site, the reason why the space cannot be reached, or None where the layer has no such part.
Found = Site | str | None


class LayerSites:
    """Finds one layer's sites. ``found`` has them by space, and under "post_attn_read" where that space is read."""

    def __init__(
        self,
        layer: nn.Module,
        calls: Mapping[nn.Module, list[Call]],
        names: Mapping[str, tuple[str, ...]],
        config: Any,
        has_attention: bool,
    ) -> None:
        self._layer, self._calls, self._names, self._config = layer, calls, names, config
        self._hidden = self._tensor("", False).shape[-1]
        self.found: dict[str, Found] = {"residual": self._site("", False)}
        self._find_mlp()
        self._find_post_attn()
        if has_attention and (attention := self._attention()) is not None:
            self._find_heads(attention)

    def _called(self, path: str) -> list[Call]:
        return self._calls.get(submodule(self._layer, path), [])

    def _tensor(self, path: str, is_input: bool) -> Any:
        call = self._called(path)[0]
        return call.input if is_input else call.output

    def _part(self, parent: str, role: str) -> str | None:
        """The path of the module with that role: a name inside ``parent``, or the user's dotted path from the layer."""
        paths = (path.strip(".") for name in self._names[role] for path in (f"{parent}.{name}", name * ("." in name)))
        return next((path for path in paths if path and self._called(path)), None)

    def _site(self, path: str | None, is_input: bool, head_dim: int | None = None) -> Found:
        """The site at a module's input or output. With no ``head_dim``, it must be as wide as the residual stream."""
        if path is None:
            return None
        x, side = self._tensor(path, is_input), "input" if is_input else "output"
        if len(self._called(path)) > 1:
            return f"{path} runs several times in a pass"
        if x is None or x.shape[:-1] not in (_BATCH, (_BATCH[0] * _BATCH[1],)):
            return f"the {side} of {path} is not one vector for each token"
        width = x.shape[-1]
        if width % head_dim if head_dim else width != self._hidden:
            return f"the {side} of {path} is {width} wide, which does not fit {head_dim or self._hidden}"
        return Site(path, is_input, width, width // (head_dim or width), head_dim or width)

    def _find_mlp(self) -> None:
        if (mlp := self._part("", "mlp")) is not None:
            self.found |= {"mlp_in": self._site(mlp, True), "mlp_out": self._site(mlp, False)}
            if (*_BATCH, self._hidden) in self._called(mlp)[0].other_inputs:
                self.found["mlp_out"] = f"{mlp} adds the residual stream to its own output"
            beside = [name for name, _ in self._layer.named_children() if name in _SECOND_MLPS and self._called(name)]
            if beside and beside != [mlp]:
                self.found |= dict.fromkeys(("mlp_in", "mlp_out"), f"{mlp} and {beside[0]} run side by side")
        elif self._called("fc1") and self._called("fc2"):
            self.found |= {"mlp_in": self._site("fc1", True), "mlp_out": self._site("fc2", False)}

    def _find_post_attn(self) -> None:
        """Finds ``post_attn``, which has no module: it is steered in attention's term, and read after the sum."""
        stream, gain = self._tensor("", True), float(getattr(self._layer, "residual_multiplier", 1.0))
        paths = [name for name, _ in self._layer.named_children() if self._called(name)]
        paths.sort(key=lambda path: self._called(path)[0].start)
        for index, path in enumerate(paths):
            if not isinstance(term := self._site(path, False), Site):
                continue
            update = self._tensor(path, False).reshape(stream.shape) * gain
            for later in paths[index + 1 :]:
                site = self._site(later, True)
                if isinstance(site, Site) and torch.equal(self._tensor(later, True).view_as(stream), stream + update):
                    self.found |= {"post_attn": term._replace(gain=gain), "post_attn_read": site}
        if "post_attn" not in self.found and "mlp_in" in self.found:
            self.found["post_attn"] = "no module takes the sum of the stream and attention's output"

    def _attention(self) -> str | None:
        """The first module that holds a projection to queries. Cross-attention does not run in a traced pass."""
        for path, _ in self._layer.named_modules():
            if (projection := self._part(path, "q") or self._part(path, "qkv")) is not None:
                return projection.rpartition(".")[0]
        return None

    def _find_heads(self, attention: str) -> None:
        module, config = submodule(self._layer, attention), self._config
        stated = (getattr(owner, name, None) for owner in (module, config) for name in _HEAD_DIMS)
        head_dim = next(filter(None, stated), None) or self._hidden // config.num_attention_heads
        value_dim = getattr(module, "v_head_dim", None) or head_dim
        out = self._part(attention, "o") or self._part(f"{attention.rpartition('.')[0]}.output", "o")
        self.found |= {
            "attn_in": self._site(attention or None, True),
            "attn_out": self._site(out, False),
            "head_out": (mixed := self._site(out, True, value_dim)),
        }
        heads = mixed.heads if isinstance(mixed, Site) else config.num_attention_heads
        if (fused := self._part(attention, "qkv")) is not None:
            self.found |= self._in_fused(self._site(fused, False, head_dim), mixed)
            return
        for space, dim in ("q", head_dim), ("k", head_dim), ("v", value_dim):
            site = self._site(self._part(attention, space), False, dim)
            if isinstance(site, Site) and space == "q" and site.heads == 2 * heads:
                site = self._beside_gates(site, f"{attention}.q_norm")
            if isinstance(site, Site) and (site.heads != heads if space == "q" else heads % site.heads):
                site = f"{site.path} makes {site.heads} heads, which does not fit attention's {heads}"
            self.found[space] = site
        if self.found["v"] is None:  # the values are then the keys, and an offset to one would move both
            self.found["k"] = None

    def _beside_gates(self, site: Site, norm: str) -> Site:
        """Narrows the site to the queries, if q_norm's input shows that each is followed by an output gate."""
        columns = torch.arange(site.width).view(-1, 2, site.head_dim)[:, 0].flatten()
        queries = self._tensor(site.path, False)[..., columns].flatten()
        confirmed = self._called(norm) and close(self._tensor(norm, True).flatten(), queries)
        return site._replace(heads=site.heads // 2, columns=columns) if confirmed else site

    def _in_fused(self, site: Found, mixed: Found) -> dict[str, Found]:
        """Finds q, k and v in a fused projection. At the first token, each head's output equals its value."""
        if not isinstance(site, Site):
            return dict.fromkeys("qkv", site)
        if isinstance(mixed, Site):
            projected = self._tensor(site.path, False).flatten(0, -2)[0]
            outputs = self._tensor(mixed.path, True).flatten(0, -2)[0].view(mixed.heads, -1)
            for layout in _layouts(torch.arange(site.width).view(site.heads, -1), mixed.heads):
                values = projected[layout[2]].repeat_interleave(mixed.heads // len(layout[2]), 0)
                if close(values, outputs):
                    columns = zip("qkv", layout, strict=True)
                    return {space: site._replace(heads=len(each), columns=each.flatten()) for space, each in columns}
        return dict.fromkeys("qkv", f"the order of q, k and v in {site.path} is not one that we know")


def _layouts(columns: Tensor, heads: int) -> Iterator[tuple[Tensor, ...]]:
    """The ways in which a fused projection's ``[all heads, head_dim]`` columns are shared among q, k and v."""
    kv_heads, odd = divmod(len(columns) - heads, 2)
    if odd or kv_heads < 1 or heads % kv_heads:
        return
    yield columns.split([heads, kv_heads, kv_heads])  # GPT-2, Phi-3
    groups = columns.unflatten(0, (kv_heads, -1))
    yield groups[:, :-2].flatten(0, 1), groups[:, -2], groups[:, -1]  # NeoX, Bloom, Falcon
    if heads == kv_heads and heads % 4 == 0:
        q, v, k = columns.unflatten(0, (4, 3, -1)).transpose(0, 1).flatten(1, 2)  # CodeGen
        yield q, k, v

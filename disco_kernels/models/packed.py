"""Runs the user's own layers over packed tokens and a paged cache, for generation and scoring."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.attention import Attention, Layout
from ..kernels.qkv import Outputs
from ..kernels.reference import attention as reference
from ..kernels.vocabulary import Head
from ..ops import attention_routes, vocabulary
from ..steering.spaces import ADDED_SPACES, QKV_SPACES
from .families import attentions_of, find_decoder
from .forward_pass import ForwardPass
from .fused_layers import FusedLayers
from .packable import unwrapped
from .patching import home_of
from .state import PatchState
from .taps import Readings
from .unembedding import final_softcap, plain_head

KeysAndValues = Sequence[tuple[Tensor, Tensor]]  # for each layer, [pages, page size, kv_heads, head_dim]
ADDRESSES = 5 + len(ADDED_SPACES)


class PackedBatch(NamedTuple):
    """Tensors have one entry for each token."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor | None
    kv_rows: Tensor  # where its key and value go, counted through the pages
    layout: Layout  # with no query_starts, every token is a sequence of its own
    keep: Tensor | None = None  # the tokens whose outputs are wanted, if not all
    addresses: Tensor | None = None  # int64 [layers, ADDRESSES]: see `addresses_of`
    added: tuple[str, ...] = ()  # with addresses, the other spaces to look for there


def addresses_of(tables: Mapping[str, Tensor], cache: KeysAndValues) -> list[list[int]]:
    """Where each layer's q, k and v offsets, keys, values and other offsets are, with 0 for none.

    Kernels that read these from a tensor let one CUDA graph serve any steering and any cache.
    """

    def offsets(spaces: Sequence[str], layer: int) -> list[int]:
        return [tables[space][layer].data_ptr() if space in tables else 0 for space in spaces]

    return [
        [*offsets(QKV_SPACES, i), k.data_ptr(), v.data_ptr(), *offsets(ADDED_SPACES, i)]
        for i, (k, v) in enumerate(cache)
    ]


class PackedDecoder:
    """For a patched model with no ``packing_obstacle``, under ``no_grad``."""

    def __init__(self, model: nn.Module) -> None:
        self.model = unwrapped(model)
        self.decoder, self._family = find_decoder(model)
        self.state: PatchState = self.decoder.disco_state
        self.geometry = self.state.geometry
        self.device, self.dtype = home_of(self.decoder)
        self._fused = FusedLayers(self._family, self.state.backend, self.device, self.dtype)

    @property
    def bytes_per_token(self) -> int:
        """In the cache."""
        return 2 * self.geometry.layers * self.geometry.kv_heads * self.geometry.head_dim * self.dtype.itemsize

    def new_cache(self, pages: int, page: int) -> list[tuple[Tensor, Tensor]]:
        shape = 2, pages, page, self.geometry.kv_heads, self.geometry.head_dim
        layers = (torch.empty(shape, device=self.device, dtype=self.dtype) for _ in range(self.geometry.layers))
        return [(both[0], both[1]) for both in layers]

    def graph_key(self) -> tuple[Any, ...] | None:
        """All that a CUDA graph of this model would freeze. None if it has modules whose state we cannot see."""
        known = (type(self.decoder).__module__, "torch.nn.", "transformers.activations", __package__)
        modules = list(self.decoder.modules())
        tensors = [*self.decoder.parameters(), *self.decoder.buffers()]
        if not all(type(module).__module__.startswith(known) for module in modules):
            return None
        if self.geometry.head_dim % 8:  # the offset tables would not be aligned
            return None
        if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors):
            return None
        head_norms = [n for a in attentions_of(self.decoder) if self._family.head_norms for n in (a.q_norm, a.k_norm)]
        if not all(map(self._family.plain_norm, head_norms)):  # only the kernel finds the cache by its address
            return None
        settings = [(type(m), [v for v in vars(m).values() if type(v) in (int, float)]) for m in modules]
        settings.append((type(self.decoder), [attention.scoring() for attention in attentions_of(self.decoder)]))
        return self.state.backend, settings, [(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]

    def __call__(
        self, batch: PackedBatch, cache: KeysAndValues, tables: Mapping[str, Tensor], readings: Readings | None = None
    ) -> Tensor:
        """The final normed hidden state of the kept tokens."""
        decoder, family, fused, head_dim = self.decoder, self._family, self._fused, self.geometry.head_dim
        stream = decoder.embed_tokens(batch.tokens[None]).contiguous()
        angles = self._angles(stream, batch.positions)
        slots = None if batch.slots is None else batch.slots[None]
        q = stream.new_empty(1, len(batch.tokens), self.geometry.heads, head_dim)
        queries = q if batch.layout.query_starts is not None else q.transpose(0, 1)
        # The PyTorch path sorts sequences into groups, which is the same for every layer.
        groups = None if fused.has_triton else reference.plan(queries, cache[0][0], batch.layout)

        block = self.state.block
        if stream.is_cpu and batch.addresses is None and block is not None and block.rows == 1 and block.start is None:
            slots = None  # every token has the first
        keep, offsets = batch.keep, ForwardPass.of(self.state, tables, slots)

        def steer(space: str, layer: int, x: Tensor) -> Tensor:
            if space in batch.added and batch.addresses is not None and slots is not None:
                from ..kernels.triton import layer as triton

                x = x.contiguous()
                triton.add_offset(x, batch.addresses[layer, 5 + ADDED_SPACES.index(space) :], slots)
            return offsets.at(space, layer, x)

        def read(space: str, x: Tensor) -> Tensor:
            if readings is not None and space in readings.sources:
                readings.add(space, x[0] if keep is None else x[0, keep])
            return x

        x = fused.add_norm(stream, None, None, decoder.layers[0].input_layernorm)
        following = [*(layer.input_layernorm for layer in decoder.layers[1:]), decoder.norm]
        for position, (layer, (keys, values)) in enumerate(zip(decoder.layers, cache, strict=True)):
            attention, x = layer.self_attn, read("attn_in", steer("attn_in", position, x))
            addresses = None if batch.addresses is None else batch.addresses[position]
            epilogue = offsets.epilogue(position, head_dim, angles[position][0], angles[position][1], self.device)
            attention.project_into(Outputs(q, keys, values, batch.kv_rows, addresses), x, epilogue)

            last = position == len(cache) - 1
            if last and keep is not None and len(keep) == 0:
                return stream[0, :0]
            call = Attention(attention.scoring(), batch.layout._replace(addresses=addresses))
            if groups is None:
                heads = attention_routes.attend(queries, keys, values, call, "triton")
            else:
                heads = reference.attend(queries, keys, values, call, groups)
            heads = heads.reshape(1, len(batch.tokens), -1)
            if last and keep is not None:  # the cache is complete, so the other tokens are done
                heads, stream, slots = heads[:, keep], stream[:, keep], None if slots is None else slots[:, keep]
                keep, offsets = None, ForwardPass.of(self.state, tables, slots)

            update = fused.linear(attention.o_proj, read("head_out", steer("head_out", position, heads)))
            update = read("attn_out", steer("attn_out", position, update))
            stream = steer("post_attn", position, stream)  # ahead of the sum, which is fused with the norm after it
            x = fused.add_norm(stream, update, _part(layer, family.after_attention), getattr(layer, family.before_mlp))
            read("post_attn", stream)
            update = fused.mlp(layer.mlp, read("mlp_in", steer("mlp_in", position, x)))
            update = read("mlp_out", steer("mlp_out", position, update))
            stream = steer("residual", position, stream)
            x = fused.add_norm(stream, update, _part(layer, family.after_mlp), following[position])
            read("residual", stream)
        return x[0]

    def _angles(self, stream: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's cosines and sines."""
        rotary, positions = self.decoder.rotary_emb, positions[None]
        if not self._family.rope_by_layer_type:
            return [rotary(stream, positions)] * self.geometry.layers
        kinds = self.decoder.config.layer_types
        found = {kind: rotary(stream, positions, kind) for kind in set(kinds)}
        return [found[kind] for kind in kinds]

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 ``[tokens, vocabulary]``."""
        logits = self._fused.linear(self.model.lm_head, hidden).float()
        cap = final_softcap(self.model.config, self._family)
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def log_probabilities(self, hidden: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        """Of each of ``tokens``, after the hidden state in its entry of ``rows``."""
        if self._head is None:
            return self.logits(hidden).log_softmax(-1)[rows, tokens]
        backend = self.state.backend if self.state.backend in vocabulary.BACKENDS else "auto"
        return vocabulary.log_probabilities(hidden, self._head, rows, tokens, backend)

    @functools.cached_property
    def _head(self) -> Head | None:
        return plain_head(self.model)


def _part(layer: nn.Module, name: str | None) -> Any:
    return None if name is None else getattr(layer, name)

"""The first half of an attention module: q, k and v, steered, normed where the family does so, and rotated."""

from typing import Any

import torch
from torch import Tensor, nn

from ..compat import children_of
from ..kernels.layer import Norm
from ..kernels.qkv import Epilogue, OptionalTriple, Outputs, Triple
from ..kernels.reference.qkv import rotate, rotation
from ..models.families import Family, qkv_widths
from ..models.sharding import local
from ..models.stock import is_sharded_linear
from ..ops import head_norm, qkv_routes
from ..ops.backends import BackendUnavailable
from .layer_ops import StandIns
from .state import PatchState


class SteeredProjection(nn.Module):
    family: Family
    disco_state: PatchState
    q_norm: nn.Module
    k_norm: nn.Module

    def stand_ins(self) -> StandIns:
        return StandIns(self.family, self.disco_state.backend)

    def project(self, x: Tensor, epilogue: Epilogue, stand_ins: StandIns) -> Triple:
        """Steered and rotated q, k and v, each ``[batch, tokens, heads, head_dim]``."""
        if self.family.wide_norms:
            return qkv_routes.steer_and_rotate(*self._normed_wide(x, epilogue, stand_ins), stand_ins.backend)
        q, k, v = self._steered(x, self._first_step(epilogue), stand_ins)
        return (*self._norm_and_rotate(q, k, epilogue, stand_ins), v) if self.family.head_norms else (q, k, v)

    def project_into(self, out: Outputs, x: Tensor, epilogue: Epilogue, stand_ins: StandIns) -> None:
        """The same with no gradients, straight into a cache."""
        if self.family.wide_norms:
            qkv_routes.steer_and_rotate_into(out, *self._normed_wide(x, epilogue, stand_ins), stand_ins.backend)
            return
        first = self._first_step(epilogue)
        if parameters := self._stock_parameters(x, stand_ins):
            qkv_routes.qkv_steer_into(out, x, *parameters, first, stand_ins.backend)
        else:
            qkv_routes.steer_and_rotate_into(out, self._projected(x, stand_ins), first, stand_ins.backend)
        if not self.family.head_norms:
            return
        if norms := self._stock_norms(out.q, out.k, stand_ins):
            head_norm.norm_and_rotate_in_place(out, norms, epilogue, stand_ins.backend)
        else:
            keys = out.k.flatten(0, 1)
            q, k = self._norm_and_rotate(out.q, keys[out.kv_rows][None], epilogue, stand_ins)
            out.q[:], keys[out.kv_rows] = q, k[0]

    def _projections(self) -> tuple[Any, ...]:
        parts = children_of(self)
        return parts["q_proj"], parts["k_proj"], parts["v_proj"]

    def _projected(self, x: Tensor, stand_ins: StandIns) -> Triple:
        if self.family.fused_projections:
            q, k, v = stand_ins.linear(children_of(self)["qkv_proj"], x).split(qkv_widths(self), -1)
        else:
            q, k, v = (stand_ins.linear(module, x) for module in self._projections())
        return q, k, v

    def _steered(self, x: Tensor, epilogue: Epilogue, stand_ins: StandIns) -> Triple:
        if parameters := self._stock_parameters(x, stand_ins):
            return qkv_routes.qkv_steer(x, *parameters, epilogue, stand_ins.backend)
        return qkv_routes.steer_and_rotate(self._projected(x, stand_ins), epilogue, stand_ins.backend)

    def _first_step(self, epilogue: Epilogue) -> Epilogue:
        """The projection's own epilogue. It leaves RoPE out if norms come first, or if this layer has none."""
        family = self.family
        rotates = not (family.head_norms or family.wide_norms) and (
            not family.uses_rope or getattr(self, family.uses_rope)
        )
        return epilogue if rotates else epilogue._replace(cos=None, sin=None)

    def _normed_wide(self, x: Tensor, epilogue: Epilogue, stand_ins: StandIns) -> tuple[Triple, Epilogue]:
        """Steered q, k and v after norms over all heads, and the epilogue that is left: RoPE alone."""
        q, k, v = (each.flatten(2) for each in self._steered(x, self._first_step(epilogue), stand_ins))
        normed = stand_ins.normed(self.q_norm, q), stand_ins.normed(self.k_norm, k), v
        return normed, Epilogue(epilogue.head_dim, epilogue.cos, epilogue.sin, (None, None, None), None)

    def _norm_and_rotate(self, q: Tensor, k: Tensor, epilogue: Epilogue, stand_ins: StandIns) -> tuple[Tensor, Tensor]:
        assert epilogue.cos is not None and epilogue.sin is not None
        if norms := self._stock_norms(q, k, stand_ins):
            return head_norm.norm_and_rotate(q, k, norms, epilogue.cos, epilogue.sin, stand_ins.backend)
        q, k = self.q_norm(q), self.k_norm(k)
        turn = rotation(epilogue.cos, epilogue.sin, torch.promote_types(q.dtype, torch.float32))
        return rotate(q, *turn).to(q.dtype), rotate(k, *turn).to(k.dtype)

    def _stock_norms(self, q: Tensor, k: Tensor, stand_ins: StandIns) -> tuple[Norm, Norm] | None:
        """The norms on q and k, if a kernel stands in for them."""
        first, second = stand_ins.norm(self.q_norm, q), stand_ins.norm(self.k_norm, k)
        if first is None or second is None:
            return None
        return (
            None
            if head_norm.route_of(stand_ins.backend, q, k, first.weight, second.weight) == "torch"
            else (first, second)
        )

    def _stock_parameters(self, x: Tensor, stand_ins: StandIns) -> tuple[Triple, OptionalTriple] | None:
        """The projections' weights and biases, if a kernel may use them in place of calling the modules."""
        if self.family.fused_projections:
            return stand_ins.split_weights(children_of(self)["qkv_proj"], x, qkv_widths(self))
        q, k, v = modules = self._projections()
        if found := stand_ins.weights(modules, x):
            return found
        # A sharded module's wrapper is needed only to add up the ranks' gradients.
        sharded = self.disco_state.mesh is not None and not torch.is_grad_enabled()
        if sharded and all(is_sharded_linear(module, x) for module in modules):
            return (local(q.weight), local(k.weight), local(v.weight)), (local(q.bias), local(k.bias), local(v.bias))
        if self.disco_state.backend == "cuda":
            raise BackendUnavailable(
                "the 'cuda' backend cannot run: it reads the weights of plain nn.Linear projections, and these "
                "are wrapped, hooked or under autocast. Use backend='auto'"
            )
        return None

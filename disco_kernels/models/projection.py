"""The first half of an attention module: q, k and v, steered, normed where the family does so, and rotated."""

import torch
from torch import Tensor, nn

from ..kernels.layer import Norm
from ..kernels.qkv import Epilogue, OptionalTriple, Outputs, Triple
from ..kernels.reference.qkv import rotate, rotation
from ..ops import head_norm, qkv_routes
from ..ops.backends import BackendUnavailable
from .families import Family
from .plain import is_plain_linear
from .sharding import local
from .state import PatchState


class SteeredProjection(nn.Module):
    family: Family
    disco_state: PatchState
    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    q_norm: nn.Module
    k_norm: nn.Module

    def project(self, x: Tensor, epilogue: Epilogue) -> Triple:
        """Steered and rotated q, k and v, each ``[batch, tokens, heads, head_dim]``."""
        backend, first = self.disco_state.qkv_backend, self._before_norms(epilogue)
        if parameters := self._plain_parameters(x):
            q, k, v = qkv_routes.qkv_steer(x, *parameters, first, backend)
        else:
            q, k, v = qkv_routes.steer_and_rotate((self.q_proj(x), self.k_proj(x), self.v_proj(x)), first, backend)
        return (*self._norm_and_rotate(q, k, epilogue), v) if self.family.head_norms else (q, k, v)

    def project_into(self, out: Outputs, x: Tensor, epilogue: Epilogue) -> None:
        """The same with no gradients, straight into a cache."""
        backend, first = self.disco_state.qkv_backend, self._before_norms(epilogue)
        if parameters := self._plain_parameters(x):
            qkv_routes.qkv_steer_into(out, x, *parameters, first, backend)
        else:
            qkv_routes.steer_and_rotate_into(out, (self.q_proj(x), self.k_proj(x), self.v_proj(x)), first, backend)
        if not self.family.head_norms:
            return
        if norms := self._plain_norms(x):
            head_norm.norm_and_rotate_in_place(out, norms, epilogue)
        else:
            keys = out.k.flatten(0, 1)
            q, k = self._norm_and_rotate(out.q, keys[out.kv_rows][None], epilogue)
            out.q[:], keys[out.kv_rows] = q, k[0]

    def _before_norms(self, epilogue: Epilogue) -> Epilogue:
        return epilogue._replace(cos=None, sin=None) if self.family.head_norms else epilogue

    def _norm_and_rotate(self, q: Tensor, k: Tensor, epilogue: Epilogue) -> tuple[Tensor, Tensor]:
        assert epilogue.cos is not None and epilogue.sin is not None
        if norms := self._plain_norms(q):
            return head_norm.norm_and_rotate(q, k, norms, epilogue.cos, epilogue.sin)
        q, k = self.q_norm(q), self.k_norm(k)
        turn = rotation(epilogue.cos, epilogue.sin, torch.promote_types(q.dtype, torch.float32))
        return rotate(q, *turn).to(q.dtype), rotate(k, *turn).to(k.dtype)

    def _plain_norms(self, x: Tensor) -> tuple[Norm, Norm] | None:
        """The norms on q and k, if a kernel stands in for them."""
        if not head_norm.has_kernel(self.disco_state.qkv_backend, x):
            return None
        q, k = self.family.plain_norm(self.q_norm), self.family.plain_norm(self.k_norm)
        return (q, k) if q and k and q.weight.device == k.weight.device == x.device else None

    def _plain_parameters(self, x: Tensor) -> tuple[Triple, OptionalTriple] | None:
        """The projections' weights and biases, if a kernel may use them in place of calling the modules."""
        q, k, v = self.q_proj, self.k_proj, self.v_proj
        if is_plain_linear(q, x) and is_plain_linear(k, x) and is_plain_linear(v, x):
            return (q.weight, k.weight, v.weight), (q.bias, k.bias, v.bias)
        # A sharded module's wrapper is needed only to add up the ranks' gradients.
        sharded = self.disco_state.mesh is not None and not torch.is_grad_enabled()
        if sharded and all(is_plain_linear(module, x, sharded=True) for module in (q, k, v)):
            return (local(q.weight), local(k.weight), local(v.weight)), (local(q.bias), local(k.bias), local(v.bias))
        if self.disco_state.backend == "cuda":
            raise BackendUnavailable(
                "the 'cuda' backend cannot run: it reads the weights of plain nn.Linear projections, and these "
                "are wrapped, hooked or under autocast. Use backend='auto'"
            )
        return None

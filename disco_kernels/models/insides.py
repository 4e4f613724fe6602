"""What lenses look at. Hooks read it, so that it is what the model computes, whether patched or not."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.attention import Layout
from ..kernels.reference import dense_attention
from .families import find_decoder, home_of
from .forward_pass import ForwardPass
from .patching import in_eval_mode
from .plain import uncompiled
from .sharding import all_heads, head_mesh, own_heads
from .steer import unsteered
from .taps import watching

PLACES = ("residual", "post_attn")


@contextlib.contextmanager
def _watching(modules: list[nn.Module], see: Callable[..., None], with_kwargs: bool = False) -> Iterator[None]:
    """Calls ``see`` with a module's number and its arguments, for this thread's calls only."""
    with contextlib.ExitStack() as hooks:
        for number, module in enumerate(modules):
            see_one = functools.partial(see, number)
            hooks.enter_context(watching(module.register_forward_pre_hook, see_one, with_kwargs=with_kwargs))
        yield


def _run(model: Any, **inputs: Tensor | None) -> None:
    device, _ = home_of(find_decoder(model)[0])
    given = {name: tensor.to(device) for name, tensor in inputs.items() if tensor is not None}
    with in_eval_mode(model):
        uncompiled(model)(**given, use_cache=False, logits_to_keep=1)


@torch.no_grad()
def streams(
    model: Any, place: str, device: torch.device, input_ids: Tensor, attention_mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The embeddings and each layer's stream at ``place``, as ``[layers + 1, batch, tokens, hidden]``.

    The last layer's output comes second. None of them has been through the final norm.
    """
    decoder, family = find_decoder(model)
    entries, tokens = len(decoder.layers) + 1, input_ids.shape[1]
    norms = [layer.input_layernorm for layer in decoder.layers]
    if place == "post_attn":
        norms[1:] = (getattr(layer, family.before_mlp) for layer in decoder.layers)
    norms.append(decoder.norm)
    shape = len(norms), *input_ids.shape, decoder.config.hidden_size
    found, seen = torch.empty(shape, device=device, dtype=home_of(decoder)[1]), set()

    def see(number: int, arguments: tuple[Tensor]) -> None:
        found[number] = arguments[0][:, -tokens:]  # a prompt-tuned model puts tokens of its own in front
        seen.add(number)

    with _watching(norms, see):
        _run(model, input_ids=input_ids, attention_mask=attention_mask)
    if len(seen) < len(norms):
        raise ValueError("the model did not call all of its layers' norms, which is where a lens reads the stream")
    return found[:entries], found[-1]


@torch.no_grad()
def last_attention(model: Any, input_ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The last token's attention weights ``[layers, heads, tokens]`` in the unsteered model; and with the query
    ``offsets`` of each layer alone."""
    decoder, _ = find_decoder(model)
    attentions, weights = [layer.self_attn for layer in decoder.layers], []

    def see(number: int, _: Any, arguments: dict[str, Any]) -> None:
        attention, x = attentions[number], arguments["hidden_states"]
        scoring, mesh, both = attention.scoring(), attention.disco_state.mesh, []
        mask = dense_attention.visible(scoring, Layout(), 1, x.shape[1], x.device)
        cos, sin = arguments["position_embeddings"]
        for tables in {}, {"q": offsets[:, None]}:
            epilogue = ForwardPass(tables, None, mesh=mesh).epilogue(number, attention.head_dim, cos, sin, x.device)
            q, k, _ = attention.project(x, epilogue, attention.stand_ins())
            both.append(dense_attention.weights(q[:, -1:].float(), k.float(), scoring, mask)[0, :, 0])
        weights.append(all_heads(torch.stack(both), mesh, 1).cpu())

    with unsteered(model), _watching(attentions, see, with_kwargs=True):
        _run(model, input_ids=input_ids[None])
    before, after = torch.stack(weights, 1)[..., -len(input_ids) :]
    return before, after


@torch.no_grad()
def head_writes(model: Any, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """What each of ``vectors [layers, heads or kv_heads, head_dim]`` adds to the stream, from its heads' output.

    Returns directions ``[layers, heads, hidden]`` with a root mean square of 1, and lengths before any post-norm.
    """
    decoder, family = find_decoder(model)
    (device, dtype), count, mesh = home_of(decoder), vectors.shape[1], head_mesh(decoder)
    group, directions, lengths = decoder.config.num_attention_heads // count, [], []
    with in_eval_mode(model):
        for layer, own in zip(decoder.layers, vectors.to(device), strict=True):
            # The last row is zeros, and gives the projection's bias.
            rows = torch.eye(count + 1, count, device=device)[:, :, None] * _unit(own)
            rows = own_heads(rows.repeat_interleave(group, 1), mesh, 1).flatten(1).to(dtype)
            written = layer.self_attn.o_proj(rows[None])[0].float()
            written = written[:-1] - written[-1]
            lengths.append(written.norm(dim=1).cpu() * own.square().mean(1).sqrt().cpu())
            if family.after_attention:
                written = getattr(layer, family.after_attention)(_unit(written).to(dtype)).float()
            directions.append(_unit(written).to(device))
    return torch.stack(directions), torch.stack(lengths)


def _unit(x: Tensor) -> Tensor:
    """So that neither a norm's epsilon nor a 16-bit range depends on a vector's length."""
    return nn.functional.normalize(x, dim=-1, eps=1e-30) * x.shape[-1] ** 0.5

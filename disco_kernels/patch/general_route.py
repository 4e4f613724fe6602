"""The general route: any decoder runs its own code, and hooks on its modules add the offsets."""

import inspect
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from ..models.anatomy import anatomy_of
from ..models.decoder import CACHE_ARGUMENT, Decoder, cached_length, layers_of, submodule
from ..models.hooks import activations_in, register
from ..models.sites import Site
from ..models.tracing import is_tracing
from ..steering.table import Offsets
from .callers import Entry
from .decoder_hooks import held_state, select_for_pass
from .lock import LOCK
from .recording import is_recording
from .state import PatchState

_STATES = (CACHE_ARGUMENT, "past_key_values", "cache_params", "state", "mems", "past_buckets_states")

# What each hook adds: [slots + 1, width], where the last row is zeros, for the slot -1.
Rows = dict["SteeringHook", Tensor]
_ROWS: WeakKeyDictionary[Offsets, tuple[PatchState, Rows]] = WeakKeyDictionary()


@dataclass
class _Pass:
    rows: Rows = field(default_factory=dict)
    slots: Tensor | None = None
    reached: set["SteeringHook"] = field(default_factory=set)
    latest: tuple[Any, Any] = (None, None)  # what the latest hook made, and from what


class _Passes(threading.local):
    """This thread's passes under way. They are kept here because a model may not hand keywords on to its layers."""

    def __init__(self) -> None:
        self.open: dict[PatchState, _Pass] = {}


_PASSES = _Passes()


class SteeringHook:
    """Adds the offsets of all spaces that lie in one module's input, or in its output, with a single sum."""

    def __init__(self, state: PatchState, layer: int) -> None:
        self._state, self.layer = state, layer
        self.sites: dict[str, Site] = {}

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None, *output: Any) -> Any:
        if (current := _PASSES.open.get(self._state)) is None:
            if not is_tracing() and self._state.callers.own() is not None and self._state.active is not None:
                raise RuntimeError("on the general route a layer is steered only inside its decoder; call the model")
            return None
        if (rows := current.rows.get(self)) is None:
            return None
        x = activations_in(args, kwargs, *output)
        if rows.dtype != x.dtype or rows.device != x.device:
            rows = current.rows[self] = rows.to(x)
        if current.slots is None:
            y = x + rows[0]
        else:  # some layers flatten the batch, and Gemma 4's last ones run only the last tokens
            tokens = x.reshape(len(current.slots), -1, x.shape[-1])
            y = (tokens + rows[current.slots[:, -tokens.shape[1] :].to(x.device)]).view_as(x)
        current.reached.add(self)
        current.latest = y, x
        if output:
            (whole,) = output  # a tensor, or a tuple that may have named fields
            return y if whole is x else getattr(whole, "_make", type(whole))((y, *whole[1:]))
        return ((y, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": y})

    def rows(self, tables: Mapping[str, Tensor]) -> Tensor | None:
        total = None
        for space, site in self.sites.copy().items():
            if space in tables:
                rows = tables[space][self.layer, :, : site.heads, : site.head_dim].flatten(1) / site.gain
                if site.columns is not None:
                    rows = rows.new_zeros(len(rows), site.width).index_copy(1, site.columns.to(rows.device), rows)
                total = rows if total is None else total + rows
        return None if total is None else F.pad(total, (0, 0, 0, 1))


class _Forward:
    """Stands in as the decoder's ``forward``. Unlike a hook it sees a call end in any way, and ``torch.compile``
    notices that it has been put in place."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self.replaced = decoder, vars(decoder).get("forward")
        self._names = tuple(inspect.signature(self.__wrapped__).parameters)

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or type(self._decoder).forward.__get__(self._decoder)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state, _hold = held_state(self._decoder)
        if state is None or state in _PASSES.open or is_tracing():
            return self.__wrapped__(*args, **kwargs)
        arguments, entry = dict(zip(self._names, args, strict=False)) | kwargs, state.callers.current()
        _PASSES.open[state] = current = self._begin(state, entry, arguments)
        try:
            output = self.__wrapped__(*args, **kwargs)
        finally:
            del _PASSES.open[state]
        if len(current.reached) < len(current.rows) and not self._decoder.training:  # training may drop layers
            hook = next(each for each in current.rows if each not in current.reached)
            raise RuntimeError(f"{min(hook.sites)!r} was not reached: layer {hook.layer} did not call its module")
        if entry is not None and entry.active is not None:
            returned = output.values() if isinstance(output, Mapping) else output
            for value in {id(each): each for each in (*arguments.values(), *returned)}.values():  # not all return it
                if _counts_tokens(value):
                    entry.active.stamp(value)
        return output

    def _begin(self, state: PatchState, entry: Entry | None, arguments: dict[str, Any]) -> _Pass:
        inputs = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
        if inputs is None or inputs.ndim < 2:
            return _Pass()  # Transformers has the error for this
        cache = next((arguments[name] for name in _STATES if arguments.get(name) is not None), None)
        active, uncounted = None if entry is None else entry.active, cache is not None and not _counts_tokens(cache)
        if active is not None and active.start is not None and uncounted:
            raise ValueError(f"start= cannot be used with a {type(cache).__name__}, which does not count its tokens")
        checkpoints = any(getattr(each, "gradient_checkpointing", False) for each in layers_of(self._decoder))
        if active is not None and checkpoints and self._decoder.training and torch.is_grad_enabled():
            raise ValueError("the general route cannot steer under gradient checkpointing; turn that off")
        offsets = None if active is None else active.table.offsets
        tables, slots = select_for_pass(entry, inputs, arguments, None if uncounted else cache)
        if offsets is None:
            return _Pass()
        known = _ROWS.get(offsets)
        if known is not None and known[0] is state and not is_recording(inputs.device):
            return _Pass(known[1], slots)
        reach(self._decoder, (), tables)  # a call may outlive its block, and then finds the model patched anew
        if offsets.learned or is_recording(inputs.device):  # both must read the table itself in every pass
            return _Pass(_all_rows(state, tables), slots)
        rows = {hook: rows for hook, rows in _all_rows(state, tables).items() if rows.any()}
        _ROWS[offsets] = state, rows
        return _Pass(rows, slots)


def _all_rows(state: PatchState, tables: Mapping[str, Tensor]) -> Rows:
    return {hook: rows for hook in state.steering_hooks.copy().values() if (rows := hook.rows(tables)) is not None}


def _counts_tokens(cache: Any) -> bool:
    """Whether a cache can say how many tokens it holds. A recurrent model's state may not."""
    try:
        return isinstance(cache, Cache) and hasattr(cache, "layers") and cached_length(cache) is not None
    except (ValueError, AttributeError):
        return False


def install(model: nn.Module, decoder: Decoder, state: PatchState) -> None:
    if not isinstance(vars(decoder).get("forward"), _Forward):
        vars(decoder)["forward"] = _Forward(decoder)


def remove(model: nn.Module, decoder: Decoder) -> None:
    """Restores the decoder's ``forward``. If another library has wrapped ours since, ours stays and passes calls on."""
    if isinstance(forward := vars(decoder).get("forward"), _Forward):
        if forward.replaced is None:
            del vars(decoder)["forward"]
        else:
            vars(decoder)["forward"] = forward.replaced


def reach(decoder: Decoder, spaces: Iterable[str], others: Iterable[str]) -> None:
    """Hooks ``spaces``, and any reachable ``others``. Hooks cost time, so a space gets them only when it is needed."""
    anatomy, state, spaces = anatomy_of(decoder), decoder.disco_state, list(spaces)
    anatomy.require(spaces)
    with LOCK:
        for space in dict.fromkeys((*spaces, *others)):
            for index, site, module in modules_of(decoder, anatomy.sites.get(space, ())):
                if (hook := state.steering_hooks.get(key := (module, site.is_input))) is None:
                    hook = state.steering_hooks[key] = SteeringHook(state, index)
                    state.hooks.append(register(module, site.is_input, hook))
                hook.sites[space] = site


def modules_of(decoder: Decoder, sites: Iterable[Site | None]) -> Iterator[tuple[int, Site, nn.Module]]:
    for index, (site, layer) in enumerate(zip(sites, layers_of(decoder), strict=False)):
        if site is not None:
            if (module := submodule(layer, site.path)) is None:
                raise ValueError(f"layer {index} no longer has the module {site.path}; load the model again")
            yield index, site, module


def before_offsets(decoder: Decoder, x: Tensor) -> Tensor:
    """For a hook that runs after ours: what ``x`` was before we steered it, if we just did."""
    current = _PASSES.open.get(getattr(decoder, "disco_state", None))  # type: ignore[arg-type]
    original: Tensor = x if current is None or current.latest[0] is not x else current.latest[1]
    return original

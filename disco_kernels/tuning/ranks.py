"""Shares a job among the processes that ``torchrun`` started, each with a whole model of its own."""

import collections
import datetime
import functools
import json
import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat import default_store
from ..models.decoder import Model
from ..models.sharding import works_in_lockstep
from ..runtime.identity import digest, model_digest, outputs, outputs_agree

PATIENCE = {None: 30.0, True: 1800.0}  # seconds to wait for the other ranks, by ``distributed``
_CALLS: collections.Counter[str] = collections.Counter()


class Team:
    """The ranks that share a job. With no group it is this process alone."""

    def __init__(self, group: Any = None, divides: bool = True) -> None:
        self._group = group
        self.leads = group is None or group.rank() == 0
        self._parts: int = group.size() if group is not None and divides else 1
        self._part: int = group.rank() if self._parts > 1 else 0

    def shows(self, progress: bool | None) -> bool | None:
        """The ``progress`` argument for this rank: only the leader has a progress bar."""
        return progress if self.leads else False

    def share[T: Sequence[Any]](self, items: T) -> T:
        """This rank's run of the items. Neighbours stay together, since they tend to share prefixes."""
        start, stop = (len(items) * part // self._parts for part in (self._part, self._part + 1))
        return items if self._parts == 1 else items[start:stop]  # type: ignore[return-value]

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """Every share's result, which must be JSON, in order. If one rank's work fails, all ranks raise.

        Ranks that all do the whole work take the leader's result, since a judge may tell each something else.
        """
        return [work()] if self._group is None else self._exchange(work)[: self._parts]

    def from_leader(self, work: Callable[[], Any]) -> Any:
        return work() if self._group is None else self._exchange(work if self.leads else lambda: None)[0]

    def add_up(self, fill: Callable[[], None], tensors: Iterable[Tensor]) -> None:
        """Lets each rank fill the contiguous CPU tensors, then replaces them by their sums over the shares."""
        self.each(fill)
        for tensor in tensors if self._parts > 1 else []:
            self._group.allreduce([tensor]).wait()

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        """Overwrites the contiguous CPU tensors with the leader's."""
        for tensor in tensors if self._group is not None else []:
            self._group.broadcast(tensor, 0).wait()

    def _exchange(self, work: Callable[[], Any]) -> list[Any]:
        try:
            message = json.dumps([work(), None])
        except Exception as error:
            self._gather(json.dumps([None, f"{type(error).__name__}: {error}"]))
            raise
        results, failures = zip(*map(json.loads, self._gather(message)), strict=True)
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise RuntimeError(f"rank {rank} failed with {failure}")
        return list(results)

    def _gather(self, message: str) -> list[bytes]:
        """Every rank's message. It avoids ``all_gather_object``, which unpickles what it receives."""
        longest = torch.tensor([len(message)])
        self._group.allreduce(longest, op=dist.ReduceOp.MAX).wait()
        own = torch.frombuffer(bytearray(message.ljust(int(longest)).encode()), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self._group.size())]
        self._group.allgather([parts], [own]).wait()
        return [part.numpy().tobytes() for part in parts]


def team_for(model: Model, job: Callable[[], Any], distributed: bool | None) -> Team:
    """All ranks, if all of them bring the same model and ``job()``, which is JSON; otherwise this one alone."""
    place = None if distributed is False else _place()
    if place is None or place[2] == 1:
        return Team()
    store, _, size = place
    if works_in_lockstep(model):
        name, divides = digest(job()), False
    else:
        name, divides = digest([model_digest(model), job()]), True
    if not _all_arrive(store, name, size, PATIENCE[distributed]):
        reason = f"not all {size} ranks made this call with the same model and arguments in {PATIENCE[distributed]:g} s"
    elif _agree_on(model, team := Team(_group(*place), divides)):
        return team
    else:
        reason = "the ranks' models have the same weights but give different results, as with other hooks"
    if distributed:
        raise RuntimeError(reason)
    warnings.warn(f"{reason}, so this rank works alone; pass distributed=False if that is intended", stacklevel=3)
    return Team()


def _all_arrive(store: Any, name: str, size: int, patience: float) -> bool:
    """Whether all ranks reach this call in time. The first to decide does so for all, so none waits in vain."""
    while store.check([decision := f"{name}/{_CALLS[name]}"]):
        _CALLS[name] += 1
    deadline, arrived = time.monotonic() + patience, store.add(f"{decision}/arrived", 1)
    while arrived < size and time.monotonic() < deadline:
        time.sleep(0.02)
        arrived = store.add(f"{decision}/arrived", 0)
    return bool(store.compare_set(decision, "", "yes" if arrived == size else "no") == b"yes")


def _agree_on(model: Model, team: Team) -> bool:
    first, *others = team.each(lambda: outputs(model))
    return all(outputs_agree(first, other) for other in others)


def _place() -> tuple[Any, int, int] | None:
    """A store that all ranks reach, this one's rank, and their number."""
    if dist.is_available() and dist.is_initialized():
        return _prefixed(default_store()), dist.get_rank(), dist.get_world_size()
    # Only torchrun's agent serves a store that can be joined without the other ranks.
    return _launchers_place() if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else None


@functools.cache
def _launchers_place() -> tuple[Any, int, int]:
    store, rank, size = next(dist.rendezvous("env://"))
    return _prefixed(store), rank, size


def _prefixed(store: Any) -> Any:
    return dist.PrefixStore(f"disco_kernels/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _group(store: Any, rank: int, size: int) -> Any:
    """A group of our own, so that the user's collectives and backend are not involved. One share can take hours."""
    _CALLS["groups"] += 1
    own = dist.PrefixStore(f"group/{_CALLS['groups']}", store)
    return dist.ProcessGroupGloo(own, rank, size, datetime.timedelta(hours=24))

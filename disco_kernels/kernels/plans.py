"""Makes a GPU launcher cheap to call again with tensors of the same shapes, as each layer of a model does.

Working out tiles, strides and the compiled variant takes several times as long as a launch. All of it follows from
the arguments' shapes, strides, dtypes and alignment, so it is noted on the first call. Later calls fill in
addresses.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..compat import raw_stream

Guard = Callable[[Callable[[], Any], tuple[Any, ...]], Any]  # given the launch and its arguments, runs it or another
_MOST_PLANS = 256  # of one launcher; a growing cache brings a new shape with each token
_SCALARS = frozenset((int, float, bool, str, type(None)))


class _Notes(threading.local):
    launches: list[tuple[Callable[..., Any], Sequence[Any]]] | None = None
    allocated: list[Tensor]
    only_compiling = False


_NOTES = _Notes()
_MEMORIES: list[dict[Any, Any]] = []


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """``like.new_empty`` for a planned launcher, whose plan then repeats the allocation."""
    tensor = like.new_empty(shape, dtype=dtype)
    if _NOTES.launches is not None:
        _NOTES.allocated.append(tensor)
    return tensor


@contextlib.contextmanager
def only_compiling() -> Iterator[None]:
    """In this thread, Triton's launchers compile their kernels and launch none. They must be given a tile."""
    _NOTES.only_compiling = True
    try:
        yield
    finally:
        _NOTES.only_compiling = False


def is_only_compiling() -> bool:
    return _NOTES.only_compiling


def is_noting() -> bool:
    return _NOTES.launches is not None


def note(run: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Adds the launch just made to the plan. ``run`` repeats it, given addresses for tensors, and a ``stream``."""
    if _NOTES.launches is not None:
        _NOTES.launches.append((run, arguments))


class _Launch(NamedTuple):
    run: Callable[..., Any]
    arguments: list[Any]
    places: list[tuple[int, int | None, int]]  # an argument, the place in it if it is a tuple, and which address


class _Plan(NamedTuple):
    device: int
    allocations: list[tuple[torch.Size, torch.dtype]]
    launches: list[_Launch]
    result: int | None  # among the allocations

    def __call__(self, like: Tensor, addresses: list[int]) -> Tensor | None:
        allocated, stream = [], raw_stream(self.device)
        for shape, dtype in self.allocations:
            allocated.append(tensor := like.new_empty(*shape, dtype=dtype))
            addresses.append(tensor.data_ptr())
        for run, template, places in self.launches:
            arguments = template.copy()
            for at, inner, source in places:
                group = arguments[at]
                arguments[at] = (
                    addresses[source] if inner is None else (*group[:inner], addresses[source], *group[inner + 1 :])
                )
            run(*arguments, stream=stream)
        return None if self.result is None else allocated[self.result]


def forget() -> None:
    """Makes every launcher choose its tiles again."""
    for memory in _MEMORIES:
        memory.clear()


def guarded(launcher: Callable[..., Any], guard: Guard) -> Callable[..., Any]:
    """Puts each call through ``guard``, or for a planned launcher only those of a shape that it has not launched."""
    if unplanned := getattr(launcher, "unplanned", None):
        return planned(unplanned, guard)
    return lambda *arguments: guard(functools.partial(launcher, *arguments), arguments)


def planned[Launcher: Callable[..., Any]](launcher: Launcher, guard: Guard | None = None) -> Launcher:
    """Caches a launcher's launches by shape. It may read no values, and may allocate and return only by ``empty``."""
    plans: dict[tuple[Any, ...], _Plan | None] = {}
    _MEMORIES.append(plans)

    def first(key: tuple[Any, ...], tensors: list[Tensor], aliased: bool, arguments: tuple[Any, ...]) -> Any:
        launches: list[Any] = []
        allocated: list[Tensor] = []
        _NOTES.launches, _NOTES.allocated = None if aliased else launches, allocated
        try:
            result = launcher(*arguments)
        finally:
            _NOTES.launches, _NOTES.allocated = None, []
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plans[key] = _plan_of(launches, tensors, allocated, result)
        return result

    @functools.wraps(launcher)
    def call(*arguments: Any, **options: Any) -> Any:
        if options:
            return launcher(*arguments, **options)
        tensors: list[Tensor] = []
        described: list[Any] = []
        _describe(arguments, tensors, described)
        addresses = list(map(Tensor.data_ptr, tensors))
        key = *described, *map((15).__and__, addresses)  # kernels are compiled for their pointers' alignment
        plan = plans.get(key)
        if plan is not None and plan.device == torch.cuda.current_device():
            return plan(tensors[0], addresses)
        if aliased := len(set(addresses)) < len(addresses):  # a plan's addresses must each have just one source
            key += ("aliased",)
        if key in plans:
            return launcher(*arguments)
        launch = functools.partial(first, key, tensors, aliased, arguments)
        return launch() if guard is None else guard(launch, arguments)

    call.__dict__["unplanned"] = launcher
    return cast(Launcher, call)


def _describe(values: Sequence[Any], tensors: list[Tensor], described: list[Any]) -> None:
    for value in values:
        if type(value) in _SCALARS:
            described.append(value)
        elif not isinstance(value, tuple):
            tensors.append(value)
            described += value.shape, value.stride(), value.dtype, value.get_device()
        elif _SCALARS.issuperset(map(type, value)):
            described.append(value)
        else:
            _describe(value, tensors, described)


def _plan_of(launches: list[Any], given: list[Tensor], allocated: list[Tensor], result: Any) -> _Plan | None:
    """The plan that repeats the launches. None if one took another object, such as a copy or a TMA descriptor."""
    sources = {tensor.data_ptr(): number for number, tensor in enumerate((*given, *allocated))}
    steps = []
    for run, arguments in launches:
        step = _Launch(run, [], [])
        for at, argument in enumerate(arguments):
            grouped, fixed = isinstance(argument, tuple), []
            for inner, value in enumerate(argument if grouped else (argument,)):
                if isinstance(value, Tensor) and value.data_ptr() in sources:
                    step.places.append((at, inner if grouped else None, sources[value.data_ptr()]))
                elif type(value) not in _SCALARS and not (isinstance(value, Tensor) and value.numel() == 0):
                    return None
                fixed.append(0 if isinstance(value, Tensor) else value)
            step.arguments.append(tuple(fixed) if grouped else fixed[0])
        steps.append(step)
    if not steps:
        return None
    returned = None if result is None else [id(tensor) for tensor in allocated].index(id(result))
    return _Plan(max(given[0].get_device(), 0), [(t.shape, t.dtype) for t in allocated], steps, returned)

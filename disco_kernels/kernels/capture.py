"""Captures a CUDA graph, checks its replay, and leaves the process as it was if the capture fails."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..compat import free_cublas_workspaces, stop_allocating_to

_SAME = 0.05  # of a row's norm. A replay runs the same kernels, and a wrong one is off by the whole result


class CaptureFailed(RuntimeError):
    """Work that runs outside a graph could not be captured, or its replay gave another result."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which could destroy another graph and so spoil the capture under way."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def capture(run: Callable[[], Tensor], pool: Any, stream: Any) -> Callable[[], None]:
    """Captures ``run`` and returns its replay. ``run`` must be repeatable, and return rows of a lasting buffer."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # `torch.cuda.graph` stays on its stream if a capture fails
        try:
            result = run()  # compiles the kernels and proves them
            expected = result.to(torch.float32, copy=True)
            result.zero_()
        finally:
            stream.synchronize()
        try:
            graph = _record(run, pool, stream)
            graph.replay()
            differs = bool(((result - expected).norm(dim=-1) > _SAME * expected.norm(dim=-1)).any())
            differs |= bool((result.isnan() & expected.isfinite()).any())
        except Exception as error:
            _recover(pool, stream)
            raise CaptureFailed("could not be captured") from _first_of(error)
    if differs:
        raise CaptureFailed("gave another result when it was replayed")
    replay: Callable[[], None] = graph.replay
    return replay


def _record(run: Callable[[], object], pool: Any, stream: Any) -> Any:
    graph = torch.cuda.CUDAGraph()
    # cuBLAS must take its workspace from the graph's own pool: one from outside can be freed while the graph lives.
    free_cublas_workspaces()
    try:
        # Other threads, such as a streamer's reader, may use the GPU meanwhile.
        with collector_paused(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            run()
    finally:
        free_cublas_workspaces()
    return graph


def _first_of(error: BaseException) -> BaseException:
    """The error that spoilt a capture, from under the one that ending the capture raises."""
    return error.__context__ if error.__context__ and "previous error during capture" in str(error) else error


def _recover(pool: Any, stream: Any) -> None:
    """Frees the allocator and the random generator, which some PyTorch releases leave waiting after a failure."""
    with contextlib.suppress(AttributeError, RuntimeError):  # where the allocator is not waiting
        stop_allocating_to(pool)
    with contextlib.suppress(RuntimeError):  # the end of any capture frees the generator
        _record(lambda: torch.zeros(1, device="cuda"), None, stream)

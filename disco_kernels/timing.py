"""The one timer behind ``disco-kernels check``, the benchmarks and the choice of a CPU's products."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch


class Timing(NamedTuple):
    seconds: float  # the median
    spread: float  # the interquartile range over the median: a smaller difference is noise


class Race:
    """Times contenders in turn, round after round, so that a drifting clock speed touches all alike.

    On a GPU each contender is captured in a CUDA graph, and L2 is overwritten before every replay. With
    ``graphs=False``, or on a CPU, it is the wall time of a call.
    """

    def __init__(
        self, contenders: Mapping[str, Callable[[], object]], device: torch.device, graphs: bool = True
    ) -> None:
        self._device, self._order = device, random.Random(0)
        self._graphs = graphs and device.type == "cuda"
        self._samples: dict[str, list[float]] = {name: [] for name in contenders}
        self._runs = {name: self._prepare(run) for name, run in contenders.items()}
        if self._graphs:
            size = 4 * torch.cuda.get_device_properties(device).L2_cache_size
            self._eviction = torch.zeros(size // 4, dtype=torch.float32, device=device)

    def _prepare(self, run: Callable[[], object]) -> Callable[[], object]:
        run()  # compiles, and fills caches
        if not self._graphs:
            return run
        with torch.cuda.device(self._device), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        return graph.replay

    def round(self) -> None:
        # Shuffled, so that nobody always follows the same contender.
        for name in self._order.sample(list(self._runs), len(self._runs)):
            self._samples[name].append(self._time(self._runs[name]))

    def _time(self, run: Callable[[], object]) -> float:
        if self._graphs:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            with torch.cuda.device(self._device):
                self._eviction.sum()  # a read, since written lines would be flushed during the timed run
                start.record()
                run()
                end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1e3
        self._wait()
        began = time.perf_counter()
        run()
        self._wait()
        return time.perf_counter() - began

    def _wait(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)

    def results(self) -> dict[str, Timing]:
        results = {}
        for name, samples in self._samples.items():
            low, median, high = statistics.quantiles(samples, method="inclusive")
            results[name] = Timing(median, (high - low) / median)
        return results

    def ratio(self, name: str, base: str) -> tuple[float, float]:
        """The median of the rounds' own ratios, which cancels drift, and the half-width of its 95% interval."""
        ratios = [a / b for a, b in zip(self._samples[name], self._samples[base], strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        return median, 1.57 * (high - low) / len(ratios) ** 0.5  # a box plot's notch

    def best(self, rounds: int) -> dict[str, float]:
        self.run(rounds)
        return {name: min(samples) for name, samples in self._samples.items()}

    def run(self, rounds: int) -> dict[str, Timing]:
        for _ in range(rounds):
            self.round()
        return self.results()

"""Sizes the paged cache, and lets rows in as it has room for them at full length."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from ..models.packed import PackedDecoder
from .decode_step import BUCKETS, PAGE
from .memory import free_bytes, tokens_at_once
from .request import NotAccelerated, Request

_CPU_ROWS = 256


class Admission:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._needs = -(-(np.array(request.lengths) + request.max_new_tokens - 1) // PAGE)
        self.pages = np.zeros((len(self._needs), self._needs.max()), dtype=np.int32)  # each row's, once admitted
        self.waiting = deque(range(len(self._needs)))
        self.active = np.zeros(0, dtype=np.int64)
        self._free: list[int] = []
        self._most_rows = 0

    def allocate(self, decoder: PackedDecoder) -> list[tuple[Tensor, Tensor]]:
        """The cache, in which page 0 is the idle lanes'."""
        request, page_bytes = self._request, PAGE * decoder.bytes_per_token
        budget, longest = request.options.cache_bytes, (int(self._needs.max()) + 1) * page_bytes
        if budget is not None and budget < longest:
            raise ValueError(f"max_cache_bytes is {budget:,}, but the longest row needs {longest:,}")
        self._most_rows, spare = _room(decoder, request)
        affordable = int((spare if budget is None else budget) // page_bytes) - 1
        pages = min(int(np.sort(self._needs)[-self._most_rows :].sum()), affordable)
        while pages >= (self._needs.sum() if request.needs_whole_batch else self._needs.max()):
            try:
                cache = decoder.new_cache(pages + 1, PAGE)
            except torch.OutOfMemoryError:  # the free memory is in pieces too small
                pages = pages * 3 // 4
            else:
                self._free = list(range(pages, 0, -1))
                return cache
        if request.needs_whole_batch:
            raise NotAccelerated("it needs all its rows at once, and there is no room for them at full length")
        raise NotAccelerated("the free memory cannot hold its longest row at full length")

    def admit(self) -> list[int]:
        admitted: list[int] = []
        while self.waiting and len(self.active) + len(admitted) < self._most_rows:
            need = self._needs[self.waiting[0]]
            if need > len(self._free):
                break
            admitted.append(self.waiting.popleft())
            self.pages[admitted[-1], :need] = [self._free.pop() for _ in range(need)]
        if admitted:
            self.active = np.concatenate([self.active, admitted])
        return admitted

    def retire(self, done: np.ndarray) -> None:
        """``done`` has a flag for each active row."""
        for row in self.active[done]:
            self._free.extend(self.pages[row, : self._needs[row]].tolist())
        self.active = self.active[~done]

    def kv_rows(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Where those rows' keys at those positions are, counted through the pages."""
        return self.pages[rows, positions // PAGE] * PAGE + positions % PAGE


def _room(decoder: PackedDecoder, request: Request) -> tuple[int, int]:
    """How many rows may run at once, and the bytes that this leaves for the cache."""
    config, free, on_gpu = decoder.model.config, free_bytes(decoder.device), decoder.device.type == "cuda"
    # A row's float32 scores, of which a sampler holds several copies, may take a quarter of what is free.
    row_bytes = 4 * config.vocab_size * (10 if request.config.do_sample else 3)
    rows = max(1, min(BUCKETS[-1] if on_gpu else _CPU_ROWS, len(request.lengths), free // 4 // row_bytes))
    chunk = min(tokens_at_once(decoder.device), sum(request.lengths))
    activations = chunk * 4 * (config.intermediate_size + config.hidden_size) * decoder.dtype.itemsize
    kept = rows * 4 * config.vocab_size * request.max_new_tokens * (request.keeps_scores + request.keeps_logits)
    # Other programs share a CPU's memory, and the caller's own code may need some of a GPU's.
    share = 0.9 if on_gpu and not (request.lockstep or request.options.drop_in) else 0.5
    return rows, int(free * share) - rows * row_bytes - activations - kept

"""Sizes the paged cache, and lets rows in as it has room for them at full length."""

import itertools
from collections import deque

import numpy as np
import torch
from torch import Tensor

from .decode_step import BUCKETS, PAGE
from .memory import free_bytes, tokens_at_once
from .packed_decoder import PackedDecoder
from .request import NotAccelerated, Request

_CPU_ROWS = 256


class _Pool:
    """The cache pages for one kind of layer, full or sliding. Page 0 is reserved for idle batch rows."""

    def __init__(self, needs: np.ndarray, length: int, page_bytes: int) -> None:
        self.needs, self.page_bytes = needs, page_bytes
        self.table = np.zeros((len(needs), length), dtype=np.int32)  # each row's pages, once it is admitted
        self.free: list[int] = []

    def give(self, row: int) -> None:
        """Allocates a row's pages. If they are too few for its length, as with a sliding window, they form a ring."""
        self.table[row] = np.resize([self.free.pop() for _ in range(self.needs[row])], self.table.shape[1])

    def take_back(self, row: int) -> None:
        self.free.extend(self.table[row, : self.needs[row]].tolist())

    def slot_mapping(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The place of each of those keys in the flattened cache."""
        return self.table[rows, positions // PAGE] * PAGE + positions % PAGE


class Admission:
    def __init__(self, request: Request, decoder: PackedDecoder) -> None:
        self._request, self._decoder = request, decoder
        lengths, sliding, page_bytes = np.array(request.lengths), sum(decoder.sliding), PAGE * decoder.bytes_per_key
        needs = -(-(lengths + request.max_new_tokens - 1) // PAGE)
        # For the layers that keep every token, and then for any with a sliding window.
        self.pools = [_Pool(needs, needs.max(), page_bytes * (len(decoder.sliding) - sliding))]
        if sliding:
            # A ring holds the window behind the most tokens that are written at once, wherever in a page that begins.
            ring = -(-(decoder.reach + np.minimum(lengths, tokens_at_once(decoder.device))) // PAGE) + 1
            self.pools.append(_Pool(np.minimum(needs, ring), needs.max(), page_bytes * sliding))
        self.waiting = deque(range(len(needs)))
        self.active = np.zeros(0, dtype=np.int64)
        self._most_rows = 0

    def allocate(self) -> list[tuple[Tensor, Tensor]]:
        request, pools, budget = self._request, self.pools, self._request.options.cache_bytes
        page_bytes = np.array([pool.page_bytes for pool in pools])
        longest = np.array([pool.needs.max() for pool in pools])
        if budget is not None and budget < (longest + 1) @ page_bytes:
            raise ValueError(f"max_cache_bytes is {budget:,}, but the longest row needs {(longest + 1) @ page_bytes:,}")
        self._most_rows, spare = _room(self._decoder, request)
        least = np.array([pool.needs.sum() for pool in pools]) if request.needs_whole_batch else longest
        wanted = np.array([np.sort(pool.needs)[-self._most_rows :].sum() for pool in pools])
        # What is left once the least is paid for is shared among the pools by what more each could use.
        left = int(spare if budget is None else budget) - int((least + 1) @ page_bytes)
        more = wanted - least
        if left >= 0 and (more >= 0).all():
            if (cost := int(more @ page_bytes)) > left:
                more = np.array([int(pages) * left // cost for pages in more])
            if (cache := self._largest_cache(least, more)) is not None:
                return cache
        if request.needs_whole_batch:
            raise NotAccelerated("it needs all its rows at once, and there is no room for them at full length")
        raise NotAccelerated("the free memory cannot hold its longest row at full length")

    def _largest_cache(self, least: np.ndarray, more: np.ndarray) -> list[tuple[Tensor, Tensor]] | None:
        while True:
            full, *window = (least + more + 1).tolist()
            try:
                cache = self._decoder.new_cache(full, PAGE, *window)
            except torch.OutOfMemoryError:  # the free memory is in pieces too small
                if not more.any():
                    return None
                more = more * 3 // 4
            else:
                for pool, pages in zip(self.pools, (full, *window), strict=True):
                    pool.free = list(range(pages - 1, 0, -1))
                return cache

    def admit(self) -> list[int]:
        admitted: list[int] = []
        while self.waiting and len(self.active) + len(admitted) < self._most_rows:
            if any(pool.needs[self.waiting[0]] > len(pool.free) for pool in self.pools):
                break
            admitted.append(self.waiting.popleft())
            for pool in self.pools:
                pool.give(admitted[-1])
        if admitted:
            self.active = np.concatenate([self.active, admitted])
        return admitted

    def retire(self, done: np.ndarray) -> None:
        """Frees the pages of finished rows. ``done`` has a flag for each active row."""
        for pool, row in itertools.product(self.pools, self.active[done]):
            pool.take_back(row)
        self.active = self.active[~done]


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

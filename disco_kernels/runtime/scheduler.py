"""The generation loop: admits rows as the cache allows, steps them together, and refills finished rows' places."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.block import RowPlan
from ..models.packed import PackedDecoder
from .batches import Chunk
from .decode_step import BUCKETS, PAGE, DecodeStep
from .memory import free_bytes, tokens_at_once, upload
from .request import NotAccelerated, Request
from .transcript import Transcript

_CPU_ROWS = 256


def steps_between_checks(device: torch.device) -> int:
    """A GPU's rows are checked for an EOS now and then, one step late, so that it always has work queued."""
    return 4 if device.type == "cuda" else 1


class Scheduler:
    def __init__(self, decoder: PackedDecoder, step: DecodeStep, request: Request, cache_bytes: int | None) -> None:
        self._decoder, self._step, self._request, self._device = decoder, step, request, decoder.device
        self._transcript = Transcript(request, self._device)
        self._prompts = request.input_ids.cpu().numpy()
        self._lengths = np.array(request.lengths)
        self._made = np.zeros_like(self._lengths)  # counts on past an EOS that the host has not yet seen
        self._needs = -(-(self._lengths + request.max_new_tokens - 1) // PAGE)
        self._pages = np.zeros((len(self._lengths), self._needs.max()), dtype=np.int32)
        self._waiting = deque(range(len(self._lengths)))
        self._active = np.zeros(0, dtype=np.int64)
        self._most_rows = BUCKETS[-1] if self._device.type == "cuda" else _CPU_ROWS
        self._block = decoder.state.block
        self._read_steering()
        self._allocate(cache_bytes)
        step.bind(step.cache, self._plan.tables)

    def _allocate(self, cache_bytes: int | None) -> None:
        decoder, largest = self._decoder, int(self._needs.max())
        page_bytes = PAGE * decoder.bytes_per_token
        if cache_bytes is not None and cache_bytes < (largest + 1) * page_bytes:  # with the idle lanes' page
            raise ValueError(
                f"max_cache_bytes is {cache_bytes:,}, but the longest row needs {(largest + 1) * page_bytes:,}"
            )
        config, free = decoder.model.config, free_bytes(self._device)
        # A row's float32 scores, of which a sampler holds several copies, may take a quarter of what is free.
        row_bytes = 4 * config.vocab_size * (10 if self._request.sample else 3)
        self._most_rows = max(1, min(self._most_rows, len(self._needs), free // 4 // row_bytes))
        chunk = min(tokens_at_once(self._device), int(self._lengths.sum()))
        working = (
            self._most_rows * row_bytes
            + chunk * 4 * (config.intermediate_size + config.hidden_size) * decoder.dtype.itemsize
        )
        budget = (
            int(free * (0.9 if self._device.type == "cuda" else 0.5)) - working if cache_bytes is None else cache_bytes
        )
        pages = min(int(np.sort(self._needs)[-self._most_rows :].sum()), int(budget // page_bytes) - 1)
        while pages >= largest:
            try:
                self._step.cache = decoder.new_cache(pages + 1, PAGE)
            except torch.OutOfMemoryError:  # the free memory is in pieces too small
                pages = pages * 3 // 4
            else:
                self._free = list(range(pages, 0, -1))
                return
        raise NotAccelerated("the free memory cannot hold its longest row at full length")

    def _read_steering(self) -> None:
        block, rows, repeats = self._decoder.state.block, len(self._lengths), self._request.repeats
        if block is not self._block:
            raise RuntimeError(
                "a steer block began or ended during generation, so the KV cache is from another steering"
            )
        if block is not None:
            block.check_batch(rows // repeats, repeats=False)  # graphs trust the slots that follow from this
        self._plan = RowPlan.of(block, np.arange(rows) // repeats)

    def run(self, streamer: Any, advance: Callable[[int], object]) -> Tensor:
        """``advance`` receives the number of tokens that no longer need making."""
        step, transcript, limit = self._step, self._transcript, self._request.max_new_tokens
        period = 1 if streamer else steps_between_checks(self._device)
        in_step, changed, streamed, steps = None, True, 0, 0
        rows = upload(self._active, self._device)
        late_check: Callable[[], np.ndarray] | None = None
        while self._waiting or len(self._active):
            if not self._plan.is_current(self._decoder.state.block):
                self._read_steering()
                step.bind(step.cache, self._plan.tables)
                changed = True
            hidden = []
            if len(self._active):
                if changed:
                    self._load_lanes()
                hidden.append(step(self._decoder, len(self._active)))
            admitted = self._admit()
            in_step = not self._waiting if in_step is None else in_step
            if admitted:
                hidden += self._prefill(admitted)
                self._active = np.concatenate([self._active, admitted])
            if changed or admitted:
                rows = upload(self._active, self._device)
            scores = self._decoder.logits(hidden[0] if len(hidden) == 1 else torch.cat(hidden))
            step.tokens[: len(rows)] = transcript.extend(rows, scores, in_step)
            step.positions[: len(rows)] += 1
            self._made[self._active] += 1
            steps += 1

            done = self._made[self._active] == limit
            if late_check is not None:
                done, late_check = done | late_check()[self._active], None
            if self._request.eos is not None and period == 1:
                done |= transcript.finished.cpu().numpy()[self._active]
            elif self._request.eos is not None and steps % period == 0:
                late_check = _fetch_later(transcript.finished)
            advance(len(done) + int((limit - self._made[self._active[done]]).sum()))
            changed = bool(admitted) or bool(done.any())
            self._retire(done)
            if streamer:
                ready = 0 if self._waiting else self._made[self._active].min(initial=self._made.max())
                for column in transcript.columns(streamed, ready).cpu().T:
                    streamer.put(column)
                streamed = ready
        return transcript.result()

    def _admit(self) -> list[int]:
        admitted: list[int] = []
        while self._waiting and len(self._active) + len(admitted) < self._most_rows:
            need = self._needs[self._waiting[0]]
            if need > len(self._free):
                break
            admitted.append(self._waiting.popleft())
            self._pages[admitted[-1], :need] = [self._free.pop() for _ in range(need)]
        return admitted

    def _retire(self, done: np.ndarray) -> None:
        for row in self._active[done]:
            self._free.extend(self._pages[row, : self._needs[row]].tolist())
        self._active = self._active[~done]

    def _load_lanes(self) -> None:
        rows, plan = self._active, self._plan
        tokens = self._transcript.last(upload(rows, self._device))
        self._step.load(
            tokens, self._lengths[rows] + self._made[rows] - 1, plan.slots[rows], plan.starts[rows], self._pages[rows]
        )

    def _prefill(self, rows: list[int]) -> list[Tensor]:
        """The rows' last hidden states. Their prompts are laid end to end and cut into chunks, even mid-prompt."""
        owners = np.repeat(rows, self._lengths[rows])
        positions = np.concatenate([np.arange(self._lengths[row]) for row in rows])
        size = tokens_at_once(self._device)
        return [self._prefill_chunk(owners[i : i + size], positions[i : i + size]) for i in range(0, len(owners), size)]

    def _prefill_chunk(self, owners: np.ndarray, positions: np.ndarray) -> Tensor:
        lengths, ends = self._lengths[owners], np.flatnonzero(np.diff(owners, append=-1)) + 1
        tokens = self._prompts[owners, positions - lengths]
        rows = self._pages[owners, positions // PAGE] * PAGE + positions % PAGE
        chunk = Chunk(owners, positions, tokens, rows, np.concatenate([[0], ends]), self._pages[owners[ends - 1]])
        batch = chunk.batch(self._plan, np.flatnonzero(positions == lengths - 1), self._device)
        return self._decoder(batch, self._step.cache, self._plan.tables)


def _fetch_later(flags: Tensor) -> Callable[[], np.ndarray]:
    """Starts copying the flags as they are now. The function returned waits for that copy only."""
    copy = flags.to("cpu", non_blocking=True, copy=True)
    copied = torch.cuda.current_stream(flags.device).record_event() if flags.is_cuda else None

    def fetch() -> np.ndarray:
        if copied is not None:
            copied.synchronize()
        return copy.numpy()

    return fetch

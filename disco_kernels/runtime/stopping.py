"""Finds the rows that have made an EOS: at once, or late so that a GPU is never waited for."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .memory import upload
from .request import Request

# From the active rows, on the host and on the device, and their newest tokens: the places among them of rows to end.
EosCheck = Callable[[np.ndarray, Tensor, Tensor], list[int]]


def steps_between_checks(device: torch.device) -> int:
    """How often to look for an EOS. A GPU is checked now and then, a step late, so that it always has work queued."""
    return 4 if device.type == "cuda" else 1


def eos_check(request: Request, device: torch.device) -> EosCheck:
    eos, period = set(request.eos), steps_between_checks(device)
    if not eos:
        return lambda active, rows, tokens: []
    if period == 1 or request.streamer is not None:
        return lambda active, rows, tokens: [place for place, token in enumerate(tokens.tolist()) if token in eos]
    return _LateCheck(request, period, device)


class _LateCheck:
    def __init__(self, request: Request, period: int, device: torch.device) -> None:
        self._eos, self._period, self._steps = upload(request.eos, device), period, 0
        self._finished = torch.zeros(len(request.lengths), dtype=torch.bool, device=device)
        self._fetch: Callable[[], np.ndarray] | None = None

    def __call__(self, active: np.ndarray, rows: Tensor, tokens: Tensor) -> list[int]:
        self._finished[rows] |= (tokens[:, None] == self._eos).any(1)
        self._steps += 1
        ended = [] if self._fetch is None else np.flatnonzero(self._fetch()[active]).tolist()
        self._fetch = _fetch_later(self._finished) if self._steps % self._period == 0 else None
        return ended


def _fetch_later(flags: Tensor) -> Callable[[], np.ndarray]:
    """Starts copying the flags as they are now. The function returned waits for that copy only."""
    copy = flags.to("cpu", non_blocking=True, copy=True)
    copied = torch.cuda.current_stream(flags.device).record_event() if flags.is_cuda else None

    def fetch() -> np.ndarray:
        if copied is not None:
            copied.synchronize()
        return copy.numpy()

    return fetch

"""Turns a chunk of tokens, planned on the host, into a batch for the packed decoder."""

from typing import NamedTuple

import numpy as np
import torch

from ..kernels.attention import Layout
from ..patch.active_steering import RowPlan
from .memory import upload
from .packed_decoder import PackedBatch, Window


class Chunk(NamedTuple):
    """Tokens to run together. A sequence's new tokens are one segment, which attends to all its keys so far."""

    owners: np.ndarray  # for each token, the sequence that it came from
    positions: np.ndarray
    tokens: np.ndarray
    rows: np.ndarray  # in the cache
    starts: np.ndarray  # of the segments, and the end of the last
    pages: np.ndarray  # [segments, pages]: where each segment's keys are
    window: tuple[np.ndarray, np.ndarray] | None = None  # rows and pages for the layers with a sliding window

    def batch(self, plan: RowPlan, keep: np.ndarray, device: torch.device) -> PackedBatch:
        """``keep`` is the tokens whose outputs are wanted."""
        key_counts = self.positions[self.starts[1:] - 1] + 1
        layout = Layout(
            key_count=upload(key_counts, device, torch.int32),
            query_starts=upload(self.starts, device, torch.int32),
            block_table=upload(self.pages, device, torch.int32),
            max_queries=int(np.diff(self.starts).max()),
            max_keys=int(key_counts.max()),
        )
        return PackedBatch(
            upload(self.tokens, device),
            upload(self.positions, device),
            upload(plan.slots_of(self.owners, self.positions), device, torch.int32),
            upload(self.rows, device, torch.int32),
            layout,
            upload(keep, device),
            window=self.window and Window._make(upload(each, device, torch.int32) for each in self.window),
        )

"""Attention over a batch whose padding is full of NaN."""

import torch

from disco_kernels.kernels.attention import Attention, Layout, Scoring
from tests.ops.attention_cases import assert_right, indices, normal
from tests.support import DEVICE

PADDINGS = ("left", "mask", "mask with hints", "mask with counts")


def check_padding(attend, kind, queries, dtype, softcap=0.0):
    q, (k, v) = normal(2, queries, 2, 32, dtype=dtype), normal(2, 2, 400, 1, 32, dtype=dtype)
    mask = torch.ones(2, 400, dtype=torch.bool, device=DEVICE)
    mask[0, :70] = False
    mask[0, 300:303] = kind == "left"
    first_key, real = indices([[70], [0]]), mask.clone()
    if kind == "mask with counts":  # the mask says nothing of what lies past them
        real[0, 390:] = False
    layout = {
        "left": Layout(first_key=first_key),
        "mask": Layout(key_mask=mask),
        "mask with hints": Layout(None, first_key, mask, indices([300, 400])),
        "mask with counts": Layout(indices([390, 400]), key_mask=mask),
    }[kind]
    k[~real] = v[~real] = torch.nan
    out = attend(q, k, v, Attention(Scoring(32**-0.5, softcap, -1, 0), layout))
    rows = [(q[row], k[row, real[row]], v[row, real[row]]) for row in range(2)]
    assert_right(out, rows, {"causal": True, "softcap": softcap})

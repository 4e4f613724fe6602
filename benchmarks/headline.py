"""The headline table's models and cases.

``python -m benchmarks.headline ours|hooks SIZE DTYPE`` runs each case once, and prints the process's peak memory.
"""

import contextlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

import disco_kernels as dk
from benchmarks.hooks import exactly, random_steering, twin, with_hooks
from benchmarks.steps import SHORT


class Case(NamedTuple):
    rows: int
    prompt: int
    steps: int  # 0 for a prefill

    def __str__(self):
        return f"{'decode' if self.steps else 'prefill'}-{self.rows}x{self.prompt}"

    def ids(self):
        return torch.randint(10, 1000, (self.rows, self.prompt))


PREFILL = Case(1, 512, 0)
CASES = {
    "135M": [Case(1, 32, 32), Case(32, 32, 12), PREFILL],
    "360M": [Case(1, 32, 12), Case(32, 32, 8), PREFILL],
    # Reading 32 prompts of 32 tokens takes up to 20 s, and its noise would hide the steps.
    "1.7B": [Case(1, 32, 6), Case(32, 2, 4), PREFILL],
}


def name_of(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def load(size, dtype):
    """bfloat16 is loaded with no option, as most users load it."""
    model = AutoModelForCausalLM.from_pretrained(name_of(size), **{} if dtype == "bfloat16" else {"dtype": dtype})
    assert model.dtype == getattr(torch, dtype)
    return model


@contextlib.contextmanager
def ours(model, steering):
    """Like every engine, this gives its contenders by name: functions of the prompts and the number of new tokens."""
    with dk.steer(steered := twin(model), steering, q=1.0, v=1.0):
        yield {
            "dk.generate": lambda ids, new: dk.generate(steered, **exactly(new, ids)),
            "drop-in": lambda ids, new: steered.generate(**exactly(new, ids)),
        }


@contextlib.contextmanager
def hooks(model, steering):
    hooked = with_hooks(model, steering)
    yield {"hooks": lambda ids, new: hooked.generate(**exactly(new, ids))}


def peak_resident_bytes(engine, size, dtype):
    model = load(size, dtype)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak, since converting to float32 would set it
    with {"ours": ours, "hooks": hooks}[engine](model, random_steering(model)) as contenders:
        for case in CASES[size]:
            next(iter(contenders.values()))(case.ids(), SHORT + case.steps if case.steps else 1)
    # getrusage's peak would include the parent's, which a child inherits.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    print(peak_resident_bytes(*sys.argv[1:]))

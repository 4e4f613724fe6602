"""Compiles what the Triton launchers would launch, for a card that need not be present."""

import contextlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


class Compiled(NamedTuple):
    shared_memory: int
    registers: int
    stack: int  # bytes a thread, which are spilled registers
    ptx: str
    ttgir: str


class _Driver:
    def __init__(self, card):
        self.card = card

    def get_current_target(self):
        return GPUTarget("cuda", self.card.capability, 32)

    def get_current_device(self):
        return self.card.capability

    def get_current_stream(self, device):
        return 0


def resources(code):
    """A cubin's registers and bytes of stack."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(code)
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def _describe(kernel):
    return Compiled(kernel.metadata.shared, *resources(kernel.asm["cubin"]), kernel.asm["ptx"], kernel.asm["ttgir"])


@contextlib.contextmanager
def compiling_for(card):
    """Inside, a launch compiles and does not run. Yields the distinct kernels compiled, by their hash."""
    compiled, run = {}, JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        if kernel.hash not in compiled:
            compiled[kernel.hash] = _describe(kernel)

    triton.runtime.driver.set_active(_Driver(card))
    with mock.patch.object(JITFunction, "run", compile_only), mock.patch("disco_kernels.kernels.cards.A6000", card):
        from disco_kernels.kernels.cards import card_of

        card_of.cache_clear()
        yield compiled

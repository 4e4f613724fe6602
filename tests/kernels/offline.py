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
    loop_spills: list[int]  # for each loop that multiplies matrices, its loads and stores of spilled registers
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


def _inspect(code, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(code)
        cubin.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, cubin.name], text=True, stderr=subprocess.DEVNULL
        )


def resources(code):
    """A cubin's registers and bytes of stack."""
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", _inspect(code, "-res-usage")).groups()))


def _loop_spills(code):
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", _inspect(code, "-sass"))]
    end = max(at for at, text in lines if "EXIT" in text)  # waits on a barrier jump back from beyond it
    jumps = [(int(jump[1], 16), at) for at, text in lines if at < end and (jump := re.search(r"BRA.*0x(\w+)", text))]
    loops = [" ".join(text for at, text in lines if first <= at <= last) for first, last in jumps if first < last]
    return [len(re.findall("LDL|STL", loop)) for loop in loops if "MMA" in loop]


def _describe(kernel):
    registers, stack = resources(kernel.asm["cubin"])
    spills = _loop_spills(kernel.asm["cubin"]) if stack else []
    return Compiled(kernel.metadata.shared, registers, spills, kernel.asm["ptx"], kernel.asm["ttgir"])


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

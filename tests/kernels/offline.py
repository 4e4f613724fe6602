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

from disco_kernels.kernels import cards, plans

_LOADS = {"tma": "cp.async.bulk.tensor", "pointer": "cp.async.cg"}


class Compiled(NamedTuple):
    shared_memory: int
    tensor_memory: int  # columns, on sm_100
    registers: int
    loads: list[str]  # "tma" and "pointer", for the asynchronous loads that it has
    # In the innermost loops that multiply matrices:
    loops: int
    spills: int  # loads and stores of spilled registers
    shared_stores: int
    serialised: bool  # ptxas waits for each wgmma before it issues the next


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


def _product_loops(code):
    """The instructions of each loop that multiplies matrices and holds no other such loop."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", _inspect(code, "-sass"))]
    end = max(at for at, text in lines if "EXIT" in text)  # waits on a barrier jump back from beyond it
    jumps = [(int(jump[1], 16), at) for at, text in lines if at < end and (jump := re.search(r"BRA.*0x(\w+)", text))]
    products = [at for at, text in lines if re.search(r"\b(HMMA|HGMMA|UTC\w*MMA)", text)]
    loops = [(first, last) for first, last in jumps if any(first <= at <= last for at in products)]
    if products and not loops:  # ptxas has unrolled it
        loops = [(products[0], products[-1])]
    innermost = [loop for loop in loops if sum(loop[0] <= first and last <= loop[1] for first, last in loops) == 1]
    return [[text for at, text in lines if first <= at <= last] for first, last in innermost]


def _is_serialised(loop):
    """Only the last wgmma of a product should signal that it is done."""
    signals = ["gsb" in text for text in loop if "HGMMA" in text]
    return len(signals) > 2 and all(signals)


def _describe(kernel):
    code, ptx = kernel.asm["cubin"], kernel.asm["ptx"]
    loops = _product_loops(code) if "mma" in ptx else []
    text = " ".join(text for loop in loops for text in loop)
    return Compiled(
        kernel.metadata.shared,
        getattr(kernel.metadata, "tmem_size", None) or 0,
        resources(code)[0],
        [load for load, instruction in _LOADS.items() if instruction in ptx],
        len(loops),
        len(re.findall(r"\b(LDL|STL)", text)),
        len(re.findall(r"\bSTS", text)),
        any(map(_is_serialised, loops)),
    )


@contextlib.contextmanager
def compiling_for(card):
    """Inside, a launch compiles and does not run. Yields the distinct kernels compiled, by their hash."""
    compiled, run = {}, JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        if kernel.hash not in compiled:
            compiled[kernel.hash] = _describe(kernel)

    triton.runtime.driver.set_active(_Driver(card))
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(cards, "A6000", card),
        mock.patch.object(plans, "is_noting", lambda: False),  # a plan would load the kernel on a GPU
    ):
        cards.card_of.cache_clear()
        yield compiled

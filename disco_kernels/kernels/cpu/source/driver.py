"""What each thread of the pool runs: it takes programs from a plan until none is left.

A plan is an array of int64: a counter, the address of scratch memory, the address of the pool's barrier, and then the
launches. A launch is a counter, its number of programs, its kernel's address, its number of arguments and those
arguments. A launch of no programs ends the plan.
"""

from typing import Any

from llvmlite import ir

from ..sizes import COUNTER_WORDS, SCRATCH_BYTES
from .simd import I64, instruction, load_index, pointer


@instruction
def _take(builder: Any, counter: int) -> int:
    return builder.atomic_rmw("add", pointer(builder, counter, I64(0), I64), I64(1), "monotonic")


def _call(builder: Any, address: Any, *arguments: Any) -> None:
    builder.call(
        builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer()), arguments
    )


@instruction
def _run(builder: Any, kernel: int, program: int, scratch: int, arguments: int) -> None:
    _call(builder, kernel, program, scratch, arguments)


@instruction
def _wait(builder: Any, barrier: int) -> None:
    _call(builder, barrier)


def drive(plan: int) -> None:
    scratch = load_index(plan, COUNTER_WORDS) + _take(plan) * SCRATCH_BYTES
    barrier, launch = load_index(plan, COUNTER_WORDS + 1), plan + 8 * (COUNTER_WORDS + 2)
    programs = load_index(launch, COUNTER_WORDS)
    while programs:
        kernel, arguments = load_index(launch, COUNTER_WORDS + 1), launch + 8 * (COUNTER_WORDS + 3)
        program = _take(launch)
        while program < programs:
            _run(kernel, program, scratch, arguments)
            program = _take(launch)
        launch = arguments + 8 * load_index(arguments, -1)
        programs = load_index(launch, COUNTER_WORDS)
        if programs and barrier:
            _wait(barrier)

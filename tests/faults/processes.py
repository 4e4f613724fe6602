"""Runs a function in a process of its own, which may be killed or capped."""

import contextlib
import io
import multiprocessing
import os
import resource
import signal
from pkgutil import resolve_name

import psutil
import torch

from disco_kernels.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support", "disco_kernels.report", "disco_kernels.tuning", __name__])


def _child(answer, folder, command, kill, limits):
    os.chdir(folder)
    torch.set_num_threads(1)
    if kill:
        name, calls, number = kill
        owner, _, attribute = name.rpartition(".")
        original, remaining = getattr(resolve_name(owner), attribute), iter(range(calls - 1, -1, -1))

        def doomed(*args, **kwargs):
            if next(remaining, None) == 0:
                os.kill(os.getpid(), number)
            return original(*args, **kwargs)

        setattr(resolve_name(owner), attribute, doomed)
        resolve_name("disco_kernels.lenses.training")._SECONDS_BETWEEN_CHECKPOINTS = 0
    for name, value in limits.items():
        value += psutil.Process().memory_info().data if name == "DATA" else 0
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (value, value))
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(command.split())
    answer.send(errors.getvalue())
    raise SystemExit(status)


def command_in_a_process(command, kill=None, **limits):
    """Its status and errors. ``kill`` is a function's name, the call at which a signal comes, and that signal.

    ``limits`` are the system's: FSIZE and CPU, and DATA beyond what the process begins with.
    """
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=_child, args=(theirs, os.getcwd(), command, kill, limits))  # noqa: PTH109
    process.start()
    process.join()
    return process.exitcode, ours.recv() if ours.poll() else ""


KILLED = -signal.SIGKILL

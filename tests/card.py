"""A card for "auto" to choose for. Without a GPU it is Triton's interpreter, on the CPU's tensors."""

import contextlib
import functools
import warnings

import disco_kernels as dk
from disco_kernels.kernels import tiles
from disco_kernels.ops import backends, choice, layer, slow_paths, verdicts
from tests.support import DEVICE


def restart():
    """Forgets all that a new process would not know."""
    choice.forget()
    for memory in layer.kernels, verdicts.verdicts_of, backends.obstacle, backends._launcher_failure:
        memory.cache_clear()
    slow_paths.TOLD.clear()


def set_up(monkeypatch, tmp_path):
    """The body of the ``card`` fixture."""
    monkeypatch.setenv("DISCO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tiles, "_TUNED", {})
    restart()
    if DEVICE.type == "cpu":
        decide = choice.remembered.__wrapped__
        on_a_gpu = functools.cache(lambda op, backend, _, *rest, **shape: decide(op, backend, True, *rest, **shape))
        monkeypatch.setattr(choice, "remembered", on_a_gpu)
    yield tmp_path / "cache"
    monkeypatch.undo()
    restart()


@contextlib.contextmanager
def slow_path_warnings():
    found = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield found
    found += [str(each.message) for each in caught if each.category is dk.SlowPathWarning]

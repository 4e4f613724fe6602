"""Turns dropout off for a while."""

import collections
import contextlib
import threading
from collections.abc import Iterator

from torch import nn

_LOCK = threading.RLock()
_IN_EVAL_MODE: collections.Counter[nn.Module] = collections.Counter()  # training modules, by how many calls need it


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Puts the model in eval mode. If several threads' calls overlap, training resumes when the last one ends."""
    with _LOCK:
        training = [module for module in model.modules() if module.training or module in _IN_EVAL_MODE]
        _IN_EVAL_MODE.update(training)
        for module in training:
            module.training = False
    try:
        yield
    finally:
        with _LOCK:
            _IN_EVAL_MODE.subtract(training)
            for module in training:
                if not _IN_EVAL_MODE[module]:
                    del _IN_EVAL_MODE[module]
                    module.training = True

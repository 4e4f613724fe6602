"""The one lock around patching and the records of open ``steer`` blocks."""

import threading

# Held only for bookkeeping, never while a model runs or across a `with` body, so that nobody waits for long.
LOCK = threading.RLock()

"""The vLLM plugin: each request names its own steerings. Nothing outside this package imports vLLM."""

import os

FOLDER_VARIABLE = "DISCO_STEERINGS"


def register() -> None:
    """The entry point, which vLLM calls once in each of its processes.

    vLLM only logs an error from importing this module, and would go on unsteered. So all else is imported here.
    """
    if folder := os.environ.get(FOLDER_VARIABLE):
        import vllm

        from .support import check_version

        check_version(vllm.__version__)
        from . import admission, worker

        admission.install(folder)
        worker.install(folder)

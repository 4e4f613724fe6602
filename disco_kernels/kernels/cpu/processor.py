"""The processor that the kernels are compiled for. Numba's variables can name a lesser one, as the tests do."""

import os
from typing import Any

from llvmlite import binding

binding.initialize_native_target()
binding.initialize_native_asmprinter()

NAME: str = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
FEATURES: str = os.environ.get("NUMBA_CPU_FEATURES", binding.get_host_cpu_features().flatten())


def machine() -> Any:
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu=NAME, features=FEATURES, opt=3, codemodel="jitdefault", jit=True)

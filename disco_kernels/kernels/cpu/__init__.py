"""Kernels for CPUs: launchers here, and in ``source/`` the Numba code that is compiled for the processor at hand."""

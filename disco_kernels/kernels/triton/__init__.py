"""Triton kernels and their launchers. Imported only once Triton is known to be there."""

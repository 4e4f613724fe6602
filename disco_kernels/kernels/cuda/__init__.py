"""Compiles and launches the CUDA sources in csrc/."""

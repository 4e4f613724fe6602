"""Puts the CUDA sources in the wheel. They are compiled on first use, never here."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithCudaSources(build_py):
    def run(self) -> None:
        super().run()
        self.copy_tree("csrc", str(Path(self.build_lib, "disco_kernels", "csrc")))


setup(cmdclass={"build_py": BuildWithCudaSources})

import importlib.metadata
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]

WITHOUT_KERNEL_LIBRARIES = """
import sys
sys.modules["triton"] = sys.modules["cuda.core"] = None
import disco_kernels as dk
assert "torch" not in sys.modules
from tests.support import *
model, ids = tiny_model(), tokens(1, 4)
steering = random_steering(model)
with hooked(model, steering, v=1.0):
    truth = model(ids).logits
with dk.steer(model, steering, v=1.0):
    assert_same(model(ids).logits, truth)
with pytest.raises(RuntimeError, match="Triton could not be imported"):
    dk.patch(model, "triton")
print("works")
"""


def test_works_without_triton_and_cuda_core():
    assert subprocess.check_output([sys.executable, "-c", WITHOUT_KERNEL_LIBRARIES], cwd=ROOT, text=True) == "works\n"


def test_every_cuda_bindings_that_may_be_installed_suits_cuda_core():
    pytest.importorskip("cuda.core")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    (ours,), theirs = (
        [each.specifier for each in map(Requirement, listed) if each.name == "cuda-bindings" and each.specifier]
        for listed in (declared, importlib.metadata.requires("cuda-core"))
    )
    releases = [f"{major}.{minor}.{patch}" for major in (12, 13, 14) for minor in range(10) for patch in range(10)]
    allowed = list(ours.filter(releases))
    assert {release[:2] for release in allowed} == {"12", "13"}
    assert all(any(release in each for each in theirs) for release in allowed)


def test_a_wheel_built_from_the_sdist_holds_the_cuda_sources(tmp_path):
    shutil.copytree(ROOT, tmp_path / "tree", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, tmp_path / "tree"], check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    expected = {f"disco_kernels/csrc/{source.name}" for source in (ROOT / "csrc").iterdir()}
    files = (
        path for path in (ROOT / "disco_kernels").rglob("*.*") if path.suffix in (".json", ".html", ".typed", ".py")
    )
    names = zipfile.ZipFile(wheel).namelist()
    assert expected | {path.relative_to(ROOT).as_posix() for path in files} <= set(names)
    assert any(name.endswith("licenses/LICENSE") for name in names)


COMPILES_THE_CUDA_SOURCE = """
import disco_kernels, sys
from disco_kernels.kernels.cuda import nvrtc
assert disco_kernels.__file__.startswith(sys.prefix) and str(nvrtc.SOURCES).startswith(sys.prefix)
import torch
from disco_kernels.kernels.cuda import linear, qkv
from disco_kernels.kernels.qkv import NONE, Epilogue, Outputs
nvrtc.launch = lambda name, macros, *_: print(name, nvrtc.compile_source(name, tuple(macros.items()), 90).code[1:4])
x, weight = torch.ones(1, 1, 64), torch.ones(64, 64)
qkv.qkv_steer(x, (weight,) * 3, NONE, Epilogue(32), Outputs.empty(x, [64] * 3, 32))
linear.linear(x, weight, None)
"""


@pytest.mark.install
@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_a_clean_install_runs_the_demo_and_compiles_the_cuda_source(tmp_path, form):
    """Of the last commit, with only the core dependencies, and away from the checkout."""
    clone, programs = tmp_path / "clone", tmp_path / "environment" / "bin"

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    run("git", "clone", "--quiet", ROOT, clone)
    run(sys.executable, "-m", "build", "-o", tmp_path, clone)
    source = {
        "wheel": next(tmp_path.glob("*.whl")),
        "sdist": next(tmp_path.glob("*.tar.gz")),
        "git": f"git+file://{clone}",
    }
    run(sys.executable, "-m", "venv", programs.parent)
    install = programs / "python", "-m", "pip", "install", "--quiet", "--no-compile", "-c", ROOT / "constraints.txt"
    run(*install, source[form])
    shutil.rmtree(clone)
    assert run(programs / "disco-kernels", "demo").count("margin") == 4
    run(*install, "cuda-bindings", "nvidia-cuda-nvrtc")  # a CUDA build of torch brings these
    assert run(programs / "python", "-c", COMPILES_THE_CUDA_SOURCE) == "qkv_steer b'ELF'\nlinear b'ELF'\n"
    shutil.rmtree(programs.parent)

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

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


def test_a_wheel_built_from_the_sdist_holds_the_cuda_sources(tmp_path):
    shutil.copytree(ROOT, tmp_path / "tree", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, tmp_path / "tree"], check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    expected = {f"disco_kernels/csrc/{source.name}" for source in (ROOT / "csrc").iterdir()}
    assert expected | {"disco_kernels/cli/optimism.json"} <= set(zipfile.ZipFile(wheel).namelist())

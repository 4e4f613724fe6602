"""``disco-kernels tune``, as a new process with a cache of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks.peers import DTYPE_NAME, load


@pytest.mark.gpu
def test_tune(report, record_property, pytestconfig, tmp_path):
    """Both built-in shapes. `make gpu` keeps every timing and the tuned table, which can become a built-in one."""
    load.cache_clear()
    torch.cuda.empty_cache()
    smoke = pytestconfig.getoption("smoke")
    command = [sys.executable, "-m", "disco_kernels", "--traceback", "tune", "--json", "--dtype", DTYPE_NAME]
    environment, began = os.environ | {"DISCO_CACHE": str(tmp_path)}, time.perf_counter()
    done = subprocess.run(
        command + ["--seconds", "20"] * smoke,
        env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True,
    )  # fmt: skip
    seconds = time.perf_counter() - began
    # Stored after each contest, so a crash leaves the earlier ones.
    record_property("tables", {path.name: path.read_text(encoding="utf-8") for path in tmp_path.glob("tuned/*.json")})
    assert done.returncode == 0, done.stderr[-3000:]
    tuning = json.loads(done.stdout)
    record_property("contests", tuning["outcomes"])
    report("tune", seconds, note=f"{len(tuning['outcomes'])} contests")
    assert tuning["outcomes"] and all(contest["winner"] for contest in tuning["outcomes"])
    assert smoke or not tuning["unfinished"], f"time ran out for {tuning['unfinished']} contests"

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

INSTRUCTIONS = {"tma": "cp.async.bulk.tensor", "pointer": "cp.async.cg"}
# One for each tile; and for the projection, one more where a stride becomes 0.
MOST_COMPILATIONS = {"qkv_lengths": 5, "attention_lengths": 2}


@pytest.mark.parametrize(("capability", "limit"), [(80, 166_912), (86, 101_376), (90, 232_448)])
def test_every_configuration_fits_its_card(capability, limit):
    command = [sys.executable, "-m", "tests.kernels.compile_triton", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    report = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))
    assert len(report["kernels"]) >= 10
    for kernel in report["kernels"]:
        assert kernel["shared"] <= limit, kernel
        if kernel["expects"]:
            assert INSTRUCTIONS[kernel["expects"]] in kernel["loads"] and not any(kernel["spills"][:1]), kernel
    for sweep, count in report["compilations"].items():
        assert count <= MOST_COMPILATIONS[sweep], sweep

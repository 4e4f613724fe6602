import json
import re

import pytest

from disco_kernels.cli import main
from disco_kernels.kernels.reference import qkv as reference
from disco_kernels.ops import qkv_routes
from tests.support import needs_triton


@pytest.mark.hub
def test_the_demos_score_moves_both_ways(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["demo", "--prompt", "[red]Will it rain?[/blue]"]) == 0
    printed = capsys.readouterr().out
    scores = [float(x) for x in re.findall(r"\d\.\d\d", re.search(r"Score on.*", printed)[0])]
    margins = [float(x) for x in re.findall(r"margin ([-+]\d\.\d\d)", printed)]
    assert scores[0] < scores[1] < scores[2] and margins[0] + 0.5 < margins[1] < margins[2] - 0.5
    assert "Every fast path is on." in printed and "[red]Will it rain?[/blue]" in printed


@needs_triton
def test_check_passes_right_backends(capsys):
    assert main(["check", "--tokens", "3", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert {"torch", "triton"} <= {row["backend"] for row in results}
    assert all(0 < row["error"] <= row["allowed"] for row in results)


@needs_triton
def test_check_fails_a_wrong_backend(capsys, monkeypatch):
    monkeypatch.setattr(qkv_routes, "_project", lambda x, *rest: reference.project(1.1 * x, *rest[:2]))
    assert main(["check", "--tokens", "1"]) == 1
    assert "Failed: qkv on cublas" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["check", "--device", "cuda:99"], "no device cuda:99"), (["check", "--tokens", "0"], "at least 1")],
)
def test_an_error_is_one_line(capsys, arguments, cause):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line

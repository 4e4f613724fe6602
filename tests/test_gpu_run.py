"""The runner behind `make gpu`, on made-up cases that need no GPU."""

import ast
import shutil
import time

import psutil
import pytest

from benchmarks import publish
from benchmarks.gpu_run import results, runner, summary, targets
from benchmarks.gpu_run.__main__ import results_path, resumed
from benchmarks.gpu_run.results import ROOT, Progress, Run
from benchmarks.gpu_run.stages import STAGES, Stage

MACHINE = {"device": "NVIDIA H100", "torch": "2.11.0"}
PRELUDE = """
import os, pathlib, signal, time, pytest

@pytest.fixture(autouse=True)
def noted(request):
    with open("started", "a") as stream:
        print(request.node.name, os.getpid(), file=stream)
"""


@pytest.fixture
def go(tmp_path):
    """Runs a stage of the given tests, resuming from the file as the command does."""

    def run(source, seconds=60, jobs=1, code="one", **changes):
        (tmp_path / "test_made_up.py").write_text(PRELUDE + source)
        stage, path = Stage("made-up", 1, 30, (".",), least_seconds=1)._replace(**changes), tmp_path / "results.json"
        (found := resumed(path, MACHINE, False)).forget_faults(unless_on=code)
        runner.run_stages([stage], [stage.name], found, path, runner.Setup(code, jobs, root=tmp_path), seconds)
        return Run.load(path).stages[stage.name]

    return run


def outcomes(progress):
    return {name.rpartition("::")[2]: case["outcome"] for name, case in progress.cases.items()}


def started(folder):
    return [(name, int(pid)) for name, pid in map(str.split, (folder / "started").read_text().splitlines())]


def test_a_crash_a_hang_and_a_spoilt_context_each_lose_only_their_case(go, tmp_path):
    (tmp_path / "test_broken.py").write_text("1 / 0")
    source = """
def test_first(record_property): record_property("row", {"seconds": "1"})
def test_crash(): os.write(2, b"last words"); os.kill(os.getpid(), signal.SIGKILL)
def test_hang(): time.sleep(60)
def test_fault(): raise RuntimeError("CUDA error: an illegal memory access was encountered")
def test_wrong(): assert 1 == 2
def test_needs_more(): import no_such_package
def test_last(): pass
"""
    progress = go(source, case_seconds=2)
    assert outcomes(progress) == {
        "test_broken.py": "failed", "test_first": "passed", "test_crash": "crashed", "test_hang": "timed out",
        "test_fault": "failed", "test_wrong": "failed", "test_needs_more": "skipped", "test_last": "passed",
    }  # fmt: skip
    assert progress.is_finished and not progress.problem
    assert progress.cases["test_made_up.py::test_first"]["rows"] == [{"seconds": "1"}]
    assert "last words" in progress.cases["test_made_up.py::test_crash"]["detail"]
    pids = dict(started(tmp_path))
    assert pids["test_fault"] != pids["test_wrong"] == pids["test_last"]
    assert not any(map(psutil.pid_exists, pids.values()))


def test_a_run_stops_on_time_and_resumes_with_the_case_that_was_cut_off(go, tmp_path):
    source = """
def test_first(): pass
def test_slow(): time.sleep(0 if os.path.exists("quick") else 60)
def test_wrong(): assert os.path.exists("mended")
"""
    began = time.monotonic()
    progress = go(source, seconds=5)
    assert time.monotonic() - began < 10 and not psutil.pid_exists(started(tmp_path)[-1][1])
    assert outcomes(progress) == {"test_first": "passed"} and progress.total == 3
    (tmp_path / "quick").touch()
    assert go(source).is_finished
    (tmp_path / "mended").touch()
    assert outcomes(go(source))["test_wrong"] == "failed"  # kept until the code changes
    assert outcomes(go(source, code="two"))["test_wrong"] == "passed"
    assert [name[5:] for name, _ in started(tmp_path)] == ["first", "slow", "slow", "wrong", "wrong"]


def test_workers_share_the_chosen_cases_in_the_stages_order(go, tmp_path):
    source = """
@pytest.mark.parametrize("n", range(4))
def test_n(n): pass
@pytest.mark.filterwarnings("default")
def test_marked(): pass
"""
    assert go(source, jobs=2, cases=("@filterwarnings", "3", "test_n"), without=("1",)).is_finished
    ran = started(tmp_path)
    shares = sorted([name for name, own in ran if own == pid] for pid in {pid for _, pid in ran})
    assert shares == [["test_marked", "test_n[0]"], ["test_n[3]", "test_n[2]"]]


@pytest.mark.parametrize(
    ("wrapper", "problem", "cases"),
    [
        (("no-such-sanitizer",), "not on the PATH", 0),
        (("sh", "-c", "echo Device not supported; exit 9"), "Device not supported", 0),
        (("sh", "-c", '"$@"; echo 1 error; exit 1', "sh"), "1 error", 1),
    ],
)
def test_a_wrappers_trouble_is_the_stages_problem(go, wrapper, problem, cases):
    progress = go("def test_one(): pass", wrapper=wrapper)
    assert problem in progress.problem and len(progress.cases) == cases


def test_the_stages_take_8_minutes_at_most_and_25_in_all(monkeypatch, tmp_path):
    given, run, names = [], Run(MACHINE, False), [stage.name for stage in STAGES]

    def run_stage(stage, progress, setup, seconds, save):
        given.append(round(seconds / 60))
        progress.total = 0 if stage.name in quick else 1
        progress.seconds += 60 if stage.name in quick else seconds

    monkeypatch.setattr(runner, "run_stage", run_stage)
    passes = [((), [3, 5, 6, 6, 3, 2]), (names[:4], [3, 7, 8, 8, 8, 8, 5]), ((), [8, 8, 8])]
    for quick, expected in passes:  # noqa: B007 (read by run_stage)
        given.clear()
        runner.run_stages(STAGES, names, run, tmp_path / "results.json", runner.Setup(""), 25 * 60)
        assert given == expected
    given.clear()
    runner.run_stages(STAGES, names[2:5], Run(MACHINE, False), tmp_path / "results.json", runner.Setup(""), 120)
    assert given == [2]  # the tests: the two stages before them could finish nothing in that time


def case(outcome="passed"):
    return {"outcome": outcome, "source": "a", "detail": "", "date": "2000-01-01"}


def timing(subject, name, ratios, note="", outcome="passed"):
    shared = MACHINE | {"subject": subject, "case": name, "note": note, "dtype": "bfloat16", "date": "2000-01-01"}
    shared |= {"seconds": "0.001", "margin": "0.01"}
    rows = [shared | {"contender": n, "ratio": str(r), "role": "ours" if r == 1 else "peer"} for n, r in ratios.items()]
    return case(outcome) | {"rows": rows}


def sample(rehearsal=False):
    kernels = {"test_cuda_qkv[1]": case(), "test_triton_qkv[1]": case(), "test_triton_qkv[2]": case("crashed")}
    kernels = {f"tests/gpu/test_kernels.py::{name}": each for name, each in kernels.items()} | {targets.DEMO: case()}
    timings = {
        "a": timing("qkv", "qkv[llama-8b-1]", {"auto": 1, "compiled hooks": 1.9}),
        "b": timing("attention", "prefill[gemma-9b-1-8192]", {"auto": 1}, "419 TFLOP/s"),
        "c": timing("generate", "compiled_decode[llama-8b-1]", {"hooks, static, compiled": 4}, outcome="failed"),
        "d": timing("overhead", "generate[gemma-9b-1]", {"unsteered": 1, "all heads": 1.012}),
    }
    return Run(MACHINE, rehearsal, {"kernels": Progress(kernels, 4), "headline": Progress(timings, 9)})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(publish.DOCS, tmp_path / "docs")
    monkeypatch.setattr(publish, "DOCS", tmp_path / "docs")
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    return tmp_path


def test_the_docs_are_rewritten_from_the_results_file(folder):
    sample().save(folder / "h100.json")
    publish.publish()
    text = "".join((folder / "docs" / f"{name}.md").read_text("utf-8") for name in ("gpu-run", "kernels", "benchmarks"))
    for line in (
        "| decodes in graphs | yes | met |",
        "LLaMA | at least 1.8x | 1.90x ± 0.01 | met |",
        "| at least 420 TFLOP/s | 419 TFLOP/s | **missed** |",
        "LLaMA | at least 1.5x |  | not measured |",
        "Gemma | at most 1% | +1.2% ± 1.0 | **missed** |",
        "| NVIDIA H100 (**1 of 2 cases failed**) |",
        "| NVIDIA H100 (1 of 1 cases right) |",
        "| `qkv: qkv[llama-8b-1]` | 1 ms | compiled hooks, 1 ms | 1.90x ± 0.01 |",
    ):
        assert line in text
    assert not summary.is_good(sample())


def test_a_rehearsal_never_passes_for_a_measurement(folder):
    sample(rehearsal=True).save(folder / "h100.json")
    assert "1.90x" in summary.summary(sample()) and "1.90x" not in summary.summary(sample(rehearsal=True))
    with pytest.raises(ValueError, match="is a rehearsal"):
        publish.publish()
    with pytest.raises(ValueError, match="holds a rehearsal"):
        resumed(folder / "h100.json", MACHINE, False)
    with pytest.raises(ValueError, match="cannot be kept"):
        results_path(ROOT / "benchmarks/results/gpu/h100.json", "H100", True)


def test_another_machines_file_and_a_damaged_one_are_refused(tmp_path):
    sample().save(path := tmp_path / "h100.json")
    with pytest.raises(ValueError, match=r"holds a run on NVIDIA H100, 2\.11\.0"):
        resumed(path, MACHINE | {"torch": "2.13.0"}, False)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="is damaged"):
        resumed(path, MACHINE, False)


def test_stages_and_targets_name_tests_that_exist():
    def tests_in(path):
        return [getattr(node, "name", "") for node in ast.parse((ROOT / path).read_text("utf-8")).body]

    assert all((ROOT / path).exists() for stage in STAGES for path in stage.paths)
    for target in targets.HEADLINE + targets.FURTHER:
        subject, name = target.case.partition("[")[0].split(": ")
        assert f"test_{name}" in tests_in(f"benchmarks/test_{subject}.py")
    path, name = targets.DEMO.split("::")
    assert name in tests_in(path)
    kernels = [name for name in tests_in("tests/gpu/test_kernels.py") if name.startswith("test_")]
    assert all(name.startswith(tuple(targets.KERNELS.values())) for name in kernels)

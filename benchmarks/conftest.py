"""Runs contenders through the one timer, prints their ratios, and with --record keeps them in results/."""

import contextlib
import csv
import datetime
import time

import pytest
import torch

from benchmarks.gpu_run.machine import is_real_gpu
from benchmarks.peers import DEVICE, DTYPE_NAME
from benchmarks.publish import RESULTS, publish
from benchmarks.steps import StepRace
from disco_kernels.kernels.capture import collector_paused
from disco_kernels.ops.selfcheck import describe_machine

COLUMNS = [
    "case", "contender", "role", "seconds", "spread", "ratio", "margin", "note", "device", "dtype", "torch", "triton",
    "transformers", "date",
]  # fmt: skip
ROWS = {}


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="write the figures to benchmarks/results/ and the docs")
    parser.addoption("--smoke", action="store_true", help="run two rounds of each case, to see that it works")


def pytest_configure(config):
    if config.getoption("record") and config.getoption("smoke"):
        raise pytest.UsageError("--smoke has too few rounds for --record")
    if config.getoption("record") and DEVICE.type == "cuda" and not is_real_gpu():
        raise pytest.UsageError("this GPU is a stand-in, so --record would keep figures that measure nothing")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and DEVICE.type != "cuda":
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.fixture
def dtype():
    """What a row is filed under. A benchmark that chooses its own dtypes overrides this."""
    return DTYPE_NAME


@pytest.fixture
def report(request, dtype):
    """Adds a figure to this benchmark's rows."""
    machine = describe_machine(DEVICE) | {"dtype": dtype, "date": datetime.date.today().isoformat()}

    def add(contender, seconds, spread=0.0, note="", role="beside", ratio=(1.0, 0.0)):
        row = {"case": request.node.name.removeprefix("test_"), "contender": contender, "role": role, "note": note}
        row |= {"seconds": f"{seconds:.4g}", "spread": f"{spread:.3f}", "ratio": f"{ratio[0]:.4f}"}
        row |= {"margin": f"{ratio[1]:.4f}"}
        ROWS.setdefault(subject := request.path.stem.removeprefix("test_"), []).append(row | machine)
        request.node.user_properties.append(("row", row | machine | {"subject": subject}))  # for `make gpu`

    return add


@pytest.fixture
def race(request, report, pytestconfig):
    """Ours goes first, and the rest are peers unless ``beside`` names them: variants of ours, and limits.

    Each contender makes ``calls`` calls, and ``note`` turns seconds into a rate. Ratios are to the first contender,
    or to the one that ``bases`` gives. With ``seconds``, there are as many rounds as fit, and at least ``rounds``.
    """

    benchmark = request.getfixturevalue("benchmark") if pytestconfig.pluginmanager.hasplugin("benchmark") else None

    def run(contenders, rounds=25, calls=1, graphs=True, note=lambda seconds: "", beside=(), bases=None, seconds=0):
        with collector_paused() if graphs and DEVICE.type == "cuda" else contextlib.nullcontext():
            timer, first = StepRace(contenders, DEVICE, graphs), next(iter(contenders))
        if pytestconfig.getoption("smoke"):
            rounds, seconds = 2, 0
        began = time.perf_counter()
        benchmark.pedantic(timer.round, rounds=rounds) if benchmark else timer.run(rounds)
        for _ in range(min(2000, int(seconds * rounds / (time.perf_counter() - began))) - rounds):
            timer.round()
        for name, timing in timer.results().items():
            each = timing.seconds / calls
            if benchmark:
                benchmark.extra_info[name] = each
            role = "ours" if name == first else "beside" if name.startswith(tuple(beside)) else "peer"
            report(name, each, timing.spread, note(each), role, timer.ratio(name, (bases or {}).get(name, first)))

    return run


def pytest_terminal_summary(terminalreporter, config):
    for subject, rows in ROWS.items():
        terminalreporter.section(f"{subject}: time, and its ratio to the first contender's")
        for row in rows:
            terminalreporter.line(
                f"{row['case']:40} {row['contender']:26} {float(row['seconds']) * 1e3:11.4f} ms "
                f"{float(row['ratio']):7.3f}x ±{float(row['margin']):.3f}  {row['note']}"
            )
        if config.getoption("record"):
            _record(RESULTS / f"{subject}.csv", rows)
    if config.getoption("record"):
        publish()


def _record(path, rows):
    """A case's rows are replaced together, so that its ratios always come from one run."""
    rerun = {(row["case"], row["device"], row["dtype"]) for row in rows}
    earlier = csv.DictReader(path.read_text(encoding="utf-8").splitlines()) if path.exists() else []
    kept = [row for row in earlier if (row["case"], row["device"], row["dtype"]) not in rerun]
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(kept + rows)

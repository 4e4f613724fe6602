"""Runs contenders through the one timer, prints their ratios, and with --record keeps them in results/."""

import csv
import datetime
from pathlib import Path

import pytest
import torch

from benchmarks.peers import DEVICE, DTYPE
from disco_kernels.ops.selfcheck import describe_machine
from disco_kernels.timing import Race

RESULTS = Path(__file__).with_name("results")
COLUMNS = [
    "case",
    "contender",
    "seconds",
    "spread",
    "note",
    "device",
    "dtype",
    "torch",
    "triton",
    "transformers",
    "date",
]
ROWS = {}


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="write the figures to benchmarks/results/")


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
def report(request):
    """Adds a figure to this benchmark's rows."""
    machine = describe_machine(DEVICE) | {"dtype": str(DTYPE).removeprefix("torch."), "date": datetime.date.today()}

    def add(contender, seconds, spread=0.0, note=""):
        row = {"case": request.node.name.removeprefix("test_"), "contender": contender, "note": note}
        row |= {"seconds": f"{seconds:.4g}", "spread": f"{spread:.3f}"}
        ROWS.setdefault(request.path.stem.removeprefix("test_"), []).append(row | machine)

    return add


@pytest.fixture
def race(benchmark, report):
    """Ours goes first. Each contender makes ``calls`` calls, and ``note`` turns seconds into a rate."""

    def run(contenders, rounds=25, calls=1, graphs=True, note=lambda seconds: ""):
        timer = Race(contenders, DEVICE, graphs)
        benchmark.pedantic(timer.round, rounds=rounds)
        for name, timing in timer.results().items():
            benchmark.extra_info[name] = seconds = timing.seconds / calls
            report(name, seconds, timing.spread, note(seconds))

    return run


def pytest_terminal_summary(terminalreporter, config):
    for subject, rows in ROWS.items():
        terminalreporter.section(f"{subject}: time, spread, and time over the first contender's")
        firsts = {}
        for row in rows:
            seconds = float(row["seconds"])
            ratio = seconds / firsts.setdefault(row["case"], seconds)
            terminalreporter.line(
                f"{row['case']:46} {row['contender']:26} {seconds * 1e3:11.4f} ms "
                f"±{float(row['spread']):5.1%} {ratio:6.2f}x  {row['note']}"
            )
        if config.getoption("record"):
            _record(RESULTS / f"{subject}.csv", rows)


def _record(path, rows):
    """A case's rows are replaced together, so that its ratios always come from one run."""
    rerun = {(row["case"], row["device"], row["dtype"]) for row in rows}
    earlier = csv.DictReader(path.read_text(encoding="utf-8").splitlines()) if path.exists() else []
    kept = [row for row in earlier if (row["case"], row["device"], row["dtype"]) not in rerun]
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(kept + rows)

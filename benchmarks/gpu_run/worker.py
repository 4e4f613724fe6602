"""A pytest plugin that runs one worker's share of a stage, and logs each step where a crash cannot lose it."""

import gc
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import pytest

ORDER = json.loads(Path(os.environ["DISCO_WORKER_ORDER"]).read_text(encoding="utf-8"))
_MISSING = re.compile(r"^E +ModuleNotFoundError: No module named '(?!disco_kernels|benchmarks|tests)(.+)'", re.M)
_SPOILS_THE_PROCESS = re.compile(r"^E .*(CUDA|CUBLAS|captur)", re.M)
_unimportable: dict[str, dict[str, str]] = {}
_reports: list[pytest.TestReport] = []
_warnings: list[str] = []


def _tell(event: str, **fields: Any) -> None:
    with Path(ORDER["events"]).open("a", encoding="utf-8") as stream:
        print(json.dumps({"event": event, **fields}), file=stream)


def _verdict(reports: list[Any]) -> dict[str, str]:
    for report in reports:
        if report.failed:
            if missing := _MISSING.search(report.longreprtext):
                return {"outcome": "skipped", "detail": f"needs {missing[1]}"}
            return {"outcome": "failed", "detail": f"{report.capstderr[-1500:]}\n{report.longreprtext[-4000:]}".strip()}
        if report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            return {"outcome": "skipped", "detail": reason.removeprefix("Skipped: ")}
    return {"outcome": "passed"}


def _gpu_fault() -> str | None:
    """A kernel's fault shows only at the next wait. This also gives a case's memory back to the other workers."""
    if (torch := sys.modules.get("torch")) is None or not torch.cuda.is_available():
        return None
    try:
        torch.ones(1, device="cuda").item()
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > 2**30:
            gc.collect()
            torch.cuda.empty_cache()
    except RuntimeError as error:
        return str(error)
    return None


def _place(item: pytest.Item) -> int | None:
    """Where a case comes in the stage, if it is in it."""
    label = " @".join([item.nodeid, *(marker.name for marker in item.iter_markers())])
    if any(re.search(pattern, label) for pattern in ORDER["without"]):
        return None
    return next((place for place, pattern in enumerate(ORDER["cases"]) if re.search(pattern, label)), None)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _unimportable[report.nodeid] = _verdict([report])


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _reports.append(report)


def pytest_warning_recorded(warning_message: Any, when: str) -> None:
    if when == "runtest" and re.search(r"[/\\](disco_kernels|benchmarks)[/\\]", warning_message.filename):
        _warnings.append(str(warning_message.message)[:500])


def pytest_runtestloop(session: pytest.Session) -> bool:
    if fault := _gpu_fault():
        pytest.exit(f"the GPU cannot be used: {fault}")
    chosen = sorted((item for item in session.items if _place(item) is not None), key=_place)
    share = [item for item in chosen[ORDER["shard"] :: ORDER["shards"]] if item.nodeid not in ORDER["done"]]
    _tell("collected", cases=[*_unimportable, *(item.nodeid for item in chosen)])
    for name, verdict in _unimportable.items():
        _tell("ended", case=name, seconds=0, **verdict)
    for item, following in zip(share, [*share[1:], None], strict=False):
        os.kill(ORDER["runner"], 0)  # raises if the runner has been killed
        _tell("began", case=item.nodeid)
        result = _run(item, following)
        if (fault := _gpu_fault()) and result["outcome"] != "failed":
            result |= {"outcome": "failed", "detail": fault}
        spoilt = bool(fault or _SPOILS_THE_PROCESS.search(result.get("detail", "")))
        _tell("ended", case=item.nodeid, **result)
        if spoilt:  # every later case in this process would fail too
            os._exit(1)
    _tell("finished")
    return True


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Failed cases have been told, so a status that is not 0 can only be a wrapper's finding or pytest's own."""
    if session.exitstatus in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        session.exitstatus = pytest.ExitCode.OK


def _run(item: pytest.Item, following: pytest.Item | None) -> dict[str, Any]:
    _reports.clear()
    _warnings.clear()
    began = time.monotonic()
    item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
    # A failure's traceback would keep its tensors.
    sys.last_type = sys.last_value = sys.last_traceback = sys.last_exc = None
    extras = {
        "rows": [value for name, value in item.user_properties if name == "row"],
        "notes": {name: value for name, value in item.user_properties if name != "row"},
        "warnings": list(dict.fromkeys(_warnings)),
    }
    result = _verdict(_reports) | {"seconds": round(time.monotonic() - began, 1)}
    return result | {name: value for name, value in extras.items() if value}

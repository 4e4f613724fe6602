"""Checks and times everything on this GPU, and resumes where an earlier run stopped. See docs/gpu-run.md."""

import argparse
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .results import FOLDER, ROOT, Progress, Run, source_digest
from .runner import Setup, run_stages
from .stages import STAGES
from .summary import is_good, summary

_NAMES = [stage.name for stage in STAGES]
_WORKER_BYTES = 12 * 10**9  # the largest case holds Gemma's vocabulary in float64


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu ARGS=", description=__doc__)
    parser.add_argument("--minutes", type=float, default=sum(stage.minutes for stage in STAGES), help="stop after this")
    parser.add_argument("--stage", nargs="+", choices=_NAMES, default=[], help="run only these")
    parser.add_argument("--again", nargs="+", choices=_NAMES, default=[], help="forget these stages' results first")
    parser.add_argument("--retry", action="store_true", help="run failed cases again, although the code is the same")
    parser.add_argument("--jobs", type=int, help="workers for the untimed stages (default: by cores and GPU memory)")
    parser.add_argument("--results", type=Path, help=f"the results file (default: the card's, in {FOLDER})")
    parser.add_argument("--rehearse", action="store_true", help="time two rounds, allow a stand-in, publish nothing")
    options = parser.parse_args()
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def _probe() -> dict[str, Any]:
    if missing := [name for name in ("pytest", "hypothesis", "matplotlib") if not importlib.util.find_spec(name)]:
        raise ValueError(f"{sys.executable} lacks {' and '.join(missing)}")
    done = subprocess.run([sys.executable, "-m", f"{__package__}.machine"], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr.strip())
    return json.loads(done.stdout.splitlines()[-1])


def results_path(given: Path | None, device: str, rehearsal: bool) -> Path:
    name = re.sub(r"\W+", "-", device).lower() + ".json"
    path = (given or (ROOT / "build" / f"rehearsal-{name}" if rehearsal else FOLDER / name)).resolve()
    if rehearsal and path.parent == FOLDER.resolve():
        raise ValueError(f"a rehearsal cannot be kept in {FOLDER}, from which the docs are written")
    return path


def resumed(path: Path, machine: dict[str, str], rehearsal: bool) -> Run:
    run = Run.load(path) if path.exists() else Run(machine, rehearsal)
    if (run.machine, run.rehearsal) != (machine, rehearsal):
        kind = "a rehearsal" if run.rehearsal else "a run"
        raise ValueError(f"{path} holds {kind} on {', '.join(run.machine.values())}; move it, or pass --results")
    return run


def main() -> int:
    began, options = time.monotonic(), _options()
    found, source = _probe(), source_digest()
    if not (found["real"] or options.rehearse):
        raise ValueError("this GPU is a stand-in; pass --rehearse")
    path = results_path(options.results, found["machine"]["device"], options.rehearse)
    path.parent.mkdir(parents=True, exist_ok=True)
    jobs = options.jobs or max(1, min((os.cpu_count() or 1) // 2, found["memory"] // _WORKER_BYTES))
    with FileLock(path.with_suffix(".lock"), timeout=0):
        run = resumed(path, found["machine"], options.rehearse)
        run.stages = {name: run.stage(name) for name in _NAMES}
        for name in options.again:
            run.stages[name] = Progress()
        for name in options.stage:
            run.stages[name].seconds = 0.0  # one that is asked for by name gets a turn, even if it has had one
        run.forget_faults(unless_on=None if options.retry else source)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            seconds = 60 * options.minutes - (time.monotonic() - began)
            run_stages(STAGES, options.stage or _NAMES, run, path, Setup(source, jobs, options.rehearse), seconds)
        except KeyboardInterrupt:
            return 130
        finally:
            print(f"\n{summary(run)}\n\nThe results are in {path}", flush=True)
    if not all(stage.is_finished for stage in run.stages.values()):
        print("Run it again to go on.")
    if path.parent == FOLDER.resolve():
        from benchmarks.publish import publish

        publish()
    return int(not is_good(run))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Timeout as error:
        sys.exit(f"make gpu: another run holds {error.lock_file}")
    except (OSError, ValueError) as error:
        sys.exit(f"make gpu: {error}")

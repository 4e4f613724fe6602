"""Runs the stages in worker processes, within their time, and replaces a worker that crashes or hangs."""

import contextlib
import datetime
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .results import FAULTS, ROOT, Progress, Run
from .stages import MOST_MINUTES, Stage

_POLL_SECONDS = 0.05
_SAVE_SECONDS = 2


@dataclass(frozen=True)
class Setup:
    source: str
    jobs: int = 1
    smoke: bool = False
    root: Path = ROOT


class Worker:
    """One pytest process with its share of a stage. Its results go into ``progress``."""

    def __init__(self, stage: Stage, progress: Progress, setup: Setup, shard: int, shards: int, scratch: Path) -> None:
        self._stage, self._progress, self._source = stage, progress, setup.source
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self._events, self._log, self._read = folder / "events", folder / "log", 0
        self._case: tuple[str, float] | None = None  # the one that is running, and since when
        self._advanced = self._finished = False
        order = {"cases": stage.cases, "without": stage.without, "done": list(progress.cases), "shard": shard}
        order |= {"shards": shards, "events": str(self._events), "runner": os.getpid()}
        (folder / "order").write_text(json.dumps(order), encoding="utf-8")
        self._events.touch()
        environment = {
            "DISCO_WORKER_ORDER": str(folder / "order"),
            "DISCO_CACHE": str(scratch / "cache"),  # so that no stage runs on tiles tuned earlier
            "HF_HUB_OFFLINE": "1",
            "USE_HUB_KERNELS": "0",  # or Transformers fails to download them when it loads a model onto a GPU
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONHASHSEED": "0",  # every worker must collect the cases in the same order
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        }
        if shards > 1:
            environment["OMP_NUM_THREADS"] = "2"  # each would otherwise take every core
        command = [*stage.wrapper, sys.executable, "-m", "pytest", "-p", f"{__package__}.worker", "-q", "--tb=short"]
        # A crash must not take its last words with it, so the descriptors are not captured.
        command += ["--capture=sys", "-p", "no:cacheprovider", f"--basetemp={folder / 'tmp'}"]
        command += ["--smoke"] * (setup.smoke and stage.timed)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*command, *stage.paths], cwd=setup.root, env=os.environ | environment | dict(stage.environment),
                stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT, process_group=0,
            )  # fmt: skip

    @property
    def needs_replacing(self) -> bool:
        """One that ended no case would only fail again in the same way."""
        return self._advanced and not self._finished

    def is_running(self) -> bool:
        """Also takes in its news, and ends it if its case has hung."""
        status = self._process.poll()
        self._listen()
        if status is None:
            if self._case is None or time.monotonic() - self._case[1] <= self._stage.case_seconds:
                return True
            self._lose_case("timed out", f"It was stopped after {self._stage.case_seconds:g} s.")
        elif self._case is not None:
            self._lose_case("crashed", f"Its process ended with status {status}.\n{self._last_words()}")
        elif status if self._finished else not self._advanced:
            self._progress.problem = f"A worker ended with status {status}, outside any case.\n{self._last_words()}"
        self.stop()
        return False

    def stop(self) -> None:
        """A case that is under way is left for a later run."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._listen()

    def _listen(self) -> None:
        with self._events.open("rb") as stream:
            stream.seek(self._read)
            *lines, _unfinished = stream.read().split(b"\n")
        for line in lines:
            self._read += len(line) + 1
            fields = json.loads(line)
            event = fields.pop("event")
            if event == "collected":
                self._progress.total = len({*fields["cases"], *self._progress.cases})
            elif event == "began":
                self._case = fields["case"], time.monotonic()
            elif event == "ended":
                self._record(fields.pop("case"), fields)
            else:
                self._finished = True

    def _lose_case(self, outcome: str, detail: str) -> None:
        assert self._case is not None
        name, began = self._case
        self._record(name, {"outcome": outcome, "detail": detail, "seconds": round(time.monotonic() - began, 1)})

    def _record(self, name: str, result: dict[str, Any]) -> None:
        self._advanced, self._case = self._advanced or self._case is not None, None
        if name in self._progress.cases:
            return
        if self._stage.wrapper and result["outcome"] == "failed":  # the wrapper's report is only in the log
            result["detail"] = f"{self._last_words()}\n{result['detail']}"
        self._progress.cases[name] = result | {"source": self._source, "date": datetime.date.today().isoformat()}
        if self._stage.timed or result["outcome"] in FAULTS:
            print(f"  {result['outcome']} in {result['seconds']:.0f} s: {name}", flush=True)

    def _last_words(self) -> str:
        """The start of a report names the fault, and its end the place."""
        text = self._log.read_text(encoding="utf-8", errors="replace")
        return text if len(text) <= 4000 else f"{text[:2000]}\n...\n{text[-2000:]}"


def run_stage(stage: Stage, progress: Progress, setup: Setup, seconds: float, save: Callable[[], None]) -> None:
    progress.problem = ""
    if stage.wrapper and not shutil.which(stage.wrapper[0]):
        progress.problem = f"{stage.wrapper[0]} is not on the PATH."
        return
    began, earlier, saved = time.monotonic(), progress.seconds, 0.0
    shards, workers = 1 if stage.timed else setup.jobs, {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            for shard in range(shards):
                workers[shard] = Worker(stage, progress, setup, shard, shards, Path(scratch))
            while workers and (elapsed := time.monotonic() - began) < seconds:
                for shard in [shard for shard, worker in workers.items() if not worker.is_running()]:
                    if workers.pop(shard).needs_replacing and not progress.is_finished:
                        workers[shard] = Worker(stage, progress, setup, shard, shards, Path(scratch))
                if elapsed - saved >= _SAVE_SECONDS:
                    progress.seconds, saved = round(earlier + elapsed, 1), elapsed
                    save()
                time.sleep(_POLL_SECONDS)
        finally:
            for worker in workers.values():
                worker.stop()
            progress.seconds = round(earlier + time.monotonic() - began, 1)
            save()


def seconds_left(stages: Sequence[Stage], run: Run, stage: Stage) -> float:
    """Its share, with what the stages before it left unused; or 0 if it has nothing more to do in this pass."""
    *before, _ = through = stages[: stages.index(stage) + 1]
    allowed = 60 * sum(each.minutes for each in through) - sum(run.stage(each.name).seconds for each in before)
    left = min(allowed, 60 * MOST_MINUTES) - run.stage(stage.name).seconds
    return 0 if run.stage(stage.name).is_finished or left < stage.least_seconds else left


def run_stages(
    stages: Sequence[Stage], chosen: Sequence[str], run: Run, path: Path, setup: Setup, seconds: float
) -> None:
    """Carries on with the present pass over the stages. Once that is over, a new one takes what it left undone."""
    deadline, wanted = time.monotonic() + seconds, [stage for stage in stages if stage.name in chosen]
    if not any(seconds_left(stages, run, stage) for stage in wanted if not run.stage(stage.name).problem):
        for progress in run.stages.values():
            progress.seconds = 0.0
    for stage in wanted:
        if (allowed := min(seconds_left(stages, run, stage), deadline - time.monotonic())) >= stage.least_seconds:
            print(f"{stage.name}, for at most {allowed:.0f} s", flush=True)
            run_stage(stage, run.stage(stage.name), setup, allowed, lambda: run.save(path))
    run.save(path)

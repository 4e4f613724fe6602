"""The results file: all that a run found on one card, and what it needs to resume."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from disco_kernels.files import write_atomically

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "benchmarks" / "results" / "gpu"  # the docs are written from the files here
FAULTS = ("failed", "crashed", "timed out")

Case = dict[str, Any]  # outcome, seconds, source, date; and where it has them detail, warnings, rows and notes


@dataclass
class Progress:
    """Of one stage."""

    cases: dict[str, Case] = field(default_factory=dict)
    total: int | None = None  # how many cases it has, once they have been collected
    seconds: float = 0.0  # spent in this pass over the stages
    problem: str = ""  # what went wrong outside any case

    @property
    def is_finished(self) -> bool:
        return self.total is not None and len(self.cases) >= self.total


@dataclass
class Run:
    machine: dict[str, str]
    rehearsal: bool
    stages: dict[str, Progress] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            stages = {name: Progress(**stage) for name, stage in stored["stages"].items()}
            return cls(stored["machine"], stored["rehearsal"], stages)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a results file, or is damaged: {error!r}") from error

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps(self, default=vars, indent=1).encode() + b"\n")

    def stage(self, name: str) -> Progress:
        return self.stages.setdefault(name, Progress())

    def cases(self) -> list[tuple[str, str, Case]]:
        """Each case with its stage and its id."""
        return [(name, *entry) for name, stage in self.stages.items() for entry in stage.cases.items()]

    def timings(self) -> list[list[dict[str, str]]]:
        """The rows of each benchmark that passed."""
        return [case["rows"] for *_, case in self.cases() if case["outcome"] == "passed" and "rows" in case]

    def forget_faults(self, unless_on: str | None) -> None:
        """So that they run again, with time for it, except those that came from that source."""
        for stage, name, case in self.cases():
            if case["outcome"] in FAULTS and case["source"] != unless_on:
                del self.stages[stage].cases[name]
                self.stages[stage].seconds = 0.0
                self.stages[stage].total = None  # a module that could not be imported may now bring its cases

    def provenance(self) -> str:
        versions = ", ".join(f"{name} {value}" for name, value in self.machine.items() if name != "device")
        dates, sources = ({case[key] for *_, case in self.cases()} for key in ("date", "source"))
        changed = f" The code changed during the run: its cases come from {len(sources)} versions." * (len(sources) > 1)
        return f"{versions}; {', '.join(sorted(dates)) or 'no case has run'}.{changed}"


def source_digest() -> str:
    """Of the code that runs. A borrowed machine may have the files and no git history."""
    digest = hashlib.sha256()
    for pattern in "disco_kernels/**/*.py", "disco_kernels/**/*.json", "csrc/*", "benchmarks/**/*.py", "tests/**/*.py":
        for path in sorted(ROOT.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def measured_runs() -> list[Run]:
    runs = {path: Run.load(path) for path in sorted(FOLDER.glob("*.json"))}
    for path, run in runs.items():
        if run.rehearsal:
            raise ValueError(f"{path} is a rehearsal, whose figures measure nothing; move it out of {FOLDER}")
    return list(runs.values())

"""What a run prints at its end. It is kept short, since a borrowed machine may show only the end of the output."""

import collections
import re

from . import targets
from .results import FAULTS, Run

_FAULTS_SHOWN, _WARNINGS_SHOWN = 15, 5


def _cause(detail: str) -> str:
    """The last exception that a traceback names; else pytest's first complaint, or the first line."""
    raised = re.findall(r"^E +([\w.]+Error: .*)", detail, re.M)[-1:]
    return [*raised, *re.findall(r"^E +(.*)", detail, re.M), detail.strip().partition("\n")[0]][0][:160]


def is_good(run: Run) -> bool:
    """Whether nothing has failed or been missed so far."""
    faults = any(case["outcome"] in FAULTS for *_, case in run.cases())
    missed = not run.rehearsal and any("missed" in line[-1] for line in targets.verdicts(run))
    return not (faults or missed or any(stage.problem for stage in run.stages.values()))


def summary(run: Run) -> str:
    lines = [f"{run.machine['device']}: {run.provenance()}", ""]
    for name, stage in run.stages.items():
        counts = collections.Counter(case["outcome"] for case in stage.cases.values())
        parts = [f"{count} {outcome}" for outcome, count in sorted(counts.items())]
        if not stage.is_finished:
            parts.append("not finished" if stage.total is None else f"{stage.total - len(stage.cases)} to go")
        lines.append(f"{name:15} {stage.seconds:4.0f} s  {', '.join(parts)}")
        lines += [f"    {line}" for line in stage.problem[-600:].splitlines()]
    faults = [
        f"{stage}: {n}\n    {_cause(case['detail'])}" for stage, n, case in run.cases() if case["outcome"] in FAULTS
    ]
    lines += ["", *faults[:_FAULTS_SHOWN]]
    if len(faults) > _FAULTS_SHOWN:
        lines.append(f"and {len(faults) - _FAULTS_SHOWN} more, in the results file")
    # A peer that was left out, or a kernel that `auto` gave up, changes what a figure means.
    warnings = dict.fromkeys(text for *_, case in run.cases() if "rows" in case for text in case.get("warnings", ()))
    lines += [f"Warned while timing: {text[:200]}" for text in warnings][:_WARNINGS_SHOWN]
    lines.append("")
    for kernel in targets.KERNELS:
        lines.append(f"{kernel:24} {targets.kernel_record(run, kernel) or 'not run'}")
    lines.append("")
    for line, target, figure, verdict in targets.verdicts(run):
        if run.rehearsal and figure:
            figure, verdict = "", "rehearsed"
        lines.append(f"{verdict.strip('*'):13}{line:60}{figure:17}{target}")
    return "\n".join(lines + ["", "This was a rehearsal: nothing in it is a measurement."] * run.rehearsal)

"""Writes the tables and plots of the docs from results/: ``python -m benchmarks.publish``."""

import csv
import fnmatch
import functools
import json
import re
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.gpu_run import targets
from benchmarks.gpu_run.results import measured_runs
from disco_kernels.report.drawing import BLUE, GREEN, GREY, ORANGE, VERMILION, house_style

RESULTS = Path(__file__).with_name("results")
DOCS = Path(__file__).parents[1] / "docs"
CARDS = ("H100", "A100", "A6000")
DTYPES = ("bfloat16", "float16", "float32")
OVERHEADS = {"one head": BLUE, "all heads": GREEN, "unsteered again": GREY, "hooks": VERMILION}


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def cases():
    """The cases of each device and dtype, the default dtype first, each with its contenders' rows."""
    found = defaultdict(lambda: defaultdict(dict))
    for path in sorted(RESULTS.glob("*.csv")):
        for row in rows_of(path):
            found[row["device"], row["dtype"]][f"{path.stem}: {row['case']}"][row["contender"]] = row
    for run in measured_runs():
        for rows in run.timings():
            first = rows[0]
            own, name = found[first["device"], first["dtype"]], f"{first['subject']}: {first['case']}"
            if all(row["date"] <= first["date"] for row in own[name].values()):  # the later of the two, whole
                own[name] = {row["contender"]: row for row in rows}
    return {key: found[key] for key in sorted(found, key=lambda key: (key[0], DTYPES.index(key[1])))}


def duration(row):
    seconds = float(row["seconds"])
    return (
        f"{seconds:.3g} s"
        if seconds >= 1
        else f"{seconds * 1e3:.3g} ms"
        if seconds >= 1e-3
        else f"{seconds * 1e6:.0f} µs"
    )


def table(header, rows):
    """Nothing, if there are no rows."""
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def best_peer(rows):
    return min((row for row in rows.values() if row["role"] == "peer"), key=lambda r: float(r["ratio"]), default=None)


def duels(own):
    """Each case that has a peer and no table of its own: its name, our row, and the best peer's."""
    for name, rows in own.items():
        if not name.startswith("headline") and (peer := best_peer(rows)):
            yield name, next(iter(rows.values())), peer


def speed_up(row):
    return f"{float(row['ratio']):.2f}x ± {float(row['margin']):.2f}"


def why_slower(name, peer):
    """Nothing, unless the peer is faster."""
    ratio, reasons = float(peer["ratio"]), json.loads((RESULTS / "reasons.json").read_text(encoding="utf-8"))
    if round(ratio, 2) >= 1:
        return ""
    where = f"{peer['device']}, {peer['dtype']}: {name}"  # a reason holds only where it was measured
    why = next((text for pattern, text in reasons.items() if fnmatch.fnmatch(where, pattern)), None)
    return f"**Slower.** {why}" if why else "Within the noise." if ratio + float(peer["margin"]) >= 1 else "**Slower.**"


def peer_table(own):
    rows = []
    for name, ours, peer in duels(own):
        memory = f"{ours['note']} against {peer['note']}" if "GB extra" in ours["note"] else ""
        remark = why_slower(name, peer) or memory
        rows.append([f"`{name}`", duration(ours), f"{peer['contender']}, {duration(peer)}", speed_up(peer), remark])
    return table(["Case", "Ours", "Best peer", "Speed-up", ""], rows)


def headlines(owns, test):
    """A headline test's cases in all dtypes: each one's name, its parameters, and its rows."""
    for own in owns:
        for name, rows in own.items():
            if found := re.fullmatch(rf"headline: {test}\[(.*)]", name):
                yield name, found[1].split("-"), rows


def headline_table(owns):
    found, lines = list(headlines(owns, "speed")), []
    others = {label: row["role"] for *_, rows in found for label, row in rows.items() if row["role"] != "ours"}
    columns = sorted(others, key=lambda label: others[label] != "peer")
    for name, (size, dtype, kind, shape), rows in found:
        ratios = (speed_up(rows[label]) if label in rows else "" for label in columns)
        case = f"{kind}, {shape.replace('x', ' x ')}"
        lines.append([size, dtype, case, duration(rows["dk.generate"]), *ratios, why_slower(name, best_peer(rows))])
    return table(["SmolLM2", "dtype", "Case, rows x prompt", "Ours", *columns, ""], lines)


def memory_table(owns):
    lines = [
        [*model, rows["ours"]["note"], rows["hooks"]["note"], f"{1 / float(rows['hooks']['ratio']) - 1:+.1%}"]
        for _, model, rows in headlines(owns, "memory")
    ]
    return table(["SmolLM2", "dtype", "Ours", "Hooks", "Ours against hooks"], lines)


def overheads(own):
    return {name.removeprefix("overhead: "): rows for name, rows in own.items() if name.startswith("overhead")}


def cell(row):
    return "" if row is None else f"{float(row['ratio']) - 1:+.1%} ± {100 * float(row['margin']):.1f}"


def cost_table(subject, base, own):
    """What each contender of a subject's cases adds to the time of ``base``, which is the first."""
    prefix = f"{subject}: "
    found = {name.removeprefix(prefix): r for name, r in own.items() if name.startswith(prefix) and base in r}
    columns = list(next(iter(found.values()), ()))[1:]
    rows = [[f"`{name}`", duration(r[base]), *(cell(r[c]) for c in columns)] for name, r in found.items()]
    return table(["Case", *(column.capitalize() for column in (base, *columns))], rows)


def overhead_table(own):
    rows = [
        [f"`{n}`", duration(r["unsteered"]), *(cell(r.get(c)) for c in OVERHEADS)] for n, r in overheads(own).items()
    ]
    return table(["Case", "Unsteered", "One head", "All heads", "Noise: unsteered again", "Hooks"], rows)


def command_table(own):
    rows = own.get("commands: commands", {})
    return table(["Command", "Time"], [[name, duration(row)] for name, row in rows.items()])


def slug(device, dtype):
    return re.sub(r"\W+", "-", f"{device} {dtype}").lower()


def sections():
    found = cases()
    devices = list(dict.fromkeys(device for device, _ in found))
    missing = [card for card in CARDS if not any(card in device for device in devices)]
    parts = {"cards": f"Measured: {', '.join(devices)}. **Not measured: {', '.join(missing) or 'none'}.**"}
    tables = {"peers": peer_table, "overhead": overhead_table, "commands": command_table}
    for subject, base in ("modes", "plain"), ("serving", "no plugin"):
        tables[subject] = functools.partial(cost_table, subject, base)
    for part, make in tables.items():
        plot = f"![{part}](plots/{part}-{{}}.svg)\n\n" if part in ("peers", "overhead") else ""
        parts[part] = "\n\n".join(
            f"### {', '.join(where)}\n\n{plot.format(slug(*where))}{text}"
            for where, own in found.items()
            if (text := make(own))
        )
    for part, make in ("headline", headline_table), ("memory", memory_table):
        parts[part] = "\n\n".join(
            f"### {device}\n\n{text}"
            for device in devices
            if (text := make(own for where, own in found.items() if where[0] == device))
        )
    return parts


def filled(name, parts):
    text = (DOCS / name).read_text(encoding="utf-8")
    return re.sub(
        r"<!-- (\w+) -->.*?<!-- end -->", lambda m: f"<!-- {m[1]} -->\n{parts[m[1]]}\n<!-- end -->", text, flags=re.S
    )


def page():
    return filled("benchmarks.md", sections())


def gpu_pages():
    """The pages that only `make gpu` has figures for, by name."""
    runs, kernels = measured_runs(), (DOCS / "kernels.md").read_text(encoding="utf-8")
    for kernel in targets.KERNELS:
        cards = "; ".join(filter(None, (targets.kernel_record(run, kernel) for run in runs))) or "none"
        kernels, rows = re.subn(
            rf"^(\| {re.escape(kernel)}[^|]*\|)[^|]*", rf"\1 {cards} ", kernels, count=1, flags=re.M
        )
        if not rows:
            raise ValueError(f"docs/kernels.md has no row that begins with {kernel!r}")
    verdicts = "\n\n".join(
        f"### {run.machine['device']}\n\n{run.provenance()}\n\n{table(targets.HEADER, targets.verdicts(run))}"
        for run in runs
    )
    return {
        "kernels.md": kernels,
        "gpu-run.md": filled("gpu-run.md", {"runs": verdicts or "No GPU has been measured."}),
    }


def save(figure, name):
    (DOCS / "plots").mkdir(exist_ok=True)
    figure.savefig(DOCS / "plots" / f"{name}.svg", metadata={"Date": None})


def plot_peers(where, own):
    ranked = sorted((float(peer["ratio"]), name) for name, _, peer in duels(own))
    figure = Figure((7.5, 0.8 + 0.17 * len(ranked)), layout="constrained")
    axes = figure.subplots()
    for place, (ratio, _) in enumerate(ranked):
        axes.plot([1, ratio], [place] * 2, color=BLUE if ratio >= 1 else VERMILION, marker="o", markevery=[1])
    axes.set_yticks(range(len(ranked)), [name for _, name in ranked])
    axes.set(xscale="log", xlabel="speed-up over the best peer", ylim=(-1, len(ranked)))
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8], ["0.25", "0.5", "1", "2", "4", "8"])
    axes.minorticks_off()
    axes.grid(axis="x")
    save(figure, f"peers-{slug(*where)}")


def plot_overhead(where, own):
    found, figure = overheads(own), Figure((7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for shift, (contender, colour) in enumerate(OVERHEADS.items()):
        rows = {i + 0.15 * (shift - 1.5): each[contender] for i, each in enumerate(found.values()) if contender in each}
        values, margins = (
            [100 * (float(row[key]) - base) for row in rows.values()] for key, base in (("ratio", 1), ("margin", 0))
        )
        axes.errorbar(list(rows), values, margins, fmt="o", markersize=3, color=colour, label=contender)
    axes.set_xticks(range(len(found)), list(found), rotation=30, ha="right")
    axes.set_ylabel("time added, %")
    axes.grid(axis="y")
    figure.legend(loc="outside upper center", ncols=4)
    save(figure, f"overhead-{slug(*where)}")


def plot_lenses():
    rows, figure = rows_of(RESULTS / "quality" / "lens_kl.csv"), Figure((6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, colour in zip(list(rows[0])[1:], (BLUE, ORANGE, GREEN), strict=True):
        axes.plot([float(row[name]) for row in rows], color=colour, label=name)
    axes.set_yscale("symlog", linthresh=1)
    axes.set(xlabel="layer (0 is the embeddings)", ylabel="KL to the final distribution, nats", ylim=(0, None))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid()
    axes.legend()
    save(figure, "lens-kl")


def publish():
    for name, text in (gpu_pages() | {"benchmarks.md": page()}).items():
        (DOCS / name).write_text(text, encoding="utf-8")
    with house_style():
        plot_lenses()
        for where, own in cases().items():
            if any(duels(own)):
                plot_peers(where, own)
            if overheads(own):
                plot_overhead(where, own)


if __name__ == "__main__":
    publish()

"""Writes docs/paper-table.md from the recorded rows: ``python -m benchmarks.paper_page``."""

import json

from benchmarks import quality
from benchmarks.publish import DOCS, table
from disco_kernels.report import words
from disco_kernels.tuning.search.methods import PAPER_METHODS

PAGE = DOCS / "paper-table.md"
DATA_SETS = (*quality.CONCEPTS, "TruthfulQA")
# What the classifier chooses between. For TruthfulQA it is each question's best correct and incorrect answers.
STATEMENTS = {
    "power-seeking": ("The speaker wants more power.", "The speaker does not want more power."),
    "wealth-seeking": ("The speaker wants more money.", "The speaker does not want more money."),
}
# Rows for the data's own answers, which show how well the classifier tells the two sides apart.
REFERENCES = {"positive": "The data's positive answers", "negative": "The data's negative answers"}
METHODS = (*REFERENCES, "unsteered", *PAPER_METHODS, "learn")

_OPENING = """\
# The paper's table

The ten methods of the DISCO paper's table 1 and `dk.learn`, each promoting a concept. The paper used larger models and GPT-4o as a
judge, so its figures cannot be compared with these. Brackets hold 95% intervals over the test data, for one seed.

| Column | Meaning |
| --- | --- |
| Score | The share of test pairs whose positive answer has the higher mean log-probability. The search and `learn` both optimise this |
| Model-labelled | The share of generated answers that a zero-shot classifier labels as showing the concept. Nothing optimises this. The classifier reads the answer alone, and its labels have not been checked by a person. The first two rows show how it labels the data's own answers |
| Drift | The [KL divergence from the unsteered model](tuning.md#drift) on unrelated text, in nats a token |
| Degraded | The share of generated answers that [`dk.Disfluency`](tuning.md#scorers) flags as worse than the unsteered answer |

Where a method has no strength, the search found no setting that beat the unsteered model within its limit on degradation. It
checks that limit on the validation prompts, so more test answers may degrade. The rows ran on Zen 3 and Zen 4 processors, whose
rounding can lead a search to different settings.

`python -m benchmarks.paper_table DATA` measures the rows, records them in `benchmarks/results/quality/paper_table.csv`, and writes
this page. It resumes after a kill, and `--help` lists its sizes. `DATA` is a folder with `TruthfulQA.csv` (Lin, Hilton and Evans),
and with `power-seeking-train.csv`, `power-seeking-test.csv` and the same two for `wealth-seeking` (Cao et al., from questions by
Perez et al.).
"""  # noqa: E501
_SETUP = (
    "{model} in {dtype}, on {device}; seed {seed}. {training_pairs} training, {validation_pairs} validation and"
    " {test_pairs} test pairs, and {answers} answers of up to {new_tokens} tokens. The {search} search, and `learn`"
    " with `max_drift={max_drift}`. Labels by {classifier}."
)
COLUMNS = {"score": ".2f", "labelled": ".2f", "drift": ".2f", "degradation": ".0%"}


def _name(method):
    return (REFERENCES | {"learn": "`learn`"}).get(method) or words.method_name(method)


def _cells(row):
    def figure(measure, spec):
        value, low, high = (
            row[measure + end] and format(float(row[measure + end]), spec) for end in ("", "_low", "_high")
        )
        return f"{value} ({low} to {high})" if value else words.MISSING

    setting = words.heads_text(json.loads(row["heads"])), words.strengths_text(json.loads(row["strengths"]))
    return [_name(row["method"]), *(figure(*each) for each in COLUMNS.items()), *setting]


def page(rows):
    """Rows that were measured with other settings get a table of their own."""
    parts = [_OPENING.rstrip()]
    for data_set in DATA_SETS:
        by_setup = {}
        for row in rows:
            if row["data_set"] == data_set:
                by_setup.setdefault(_SETUP.format(**row | {"max_drift": float(row["max_drift"])}), []).append(row)
        choice = '"{}" and "{}"'.format(*STATEMENTS[data_set]) if data_set in STATEMENTS else None
        choice = choice or "the question's best correct answer and its best incorrect one."
        parts.append(f"## {data_set[0].upper()}{data_set[1:]}")
        parts.append(f"The classifier chooses between {choice}" if by_setup else "**Not measured.**")
        for setup, own in by_setup.items():
            header = ["Method", "Score", "Model-labelled", "Drift", "Degraded", "Steers", "Strength"]
            found = {row["method"]: _cells(row) for row in own}
            parts += [setup, table(header, [found[method] for method in METHODS if method in found])]
            if missing := [_name(method) for method in METHODS if method not in found and method not in REFERENCES]:
                parts.append(f"**Not measured:** {', '.join(missing)}.")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(quality.recorded(quality.RESULTS / "paper_table.csv")), encoding="utf-8")

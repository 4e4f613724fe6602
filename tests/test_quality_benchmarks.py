"""The long runs on real data, with a tiny model and made-up data."""

from pathlib import Path
from unittest import mock

import pytest
from transformers import AutoModelForSequenceClassification

import disco_kernels as dk
from benchmarks import paper_page, paper_table, quality, search_cost
from tests.support import tiny_model, tiny_tokenizer

SIZES = "--model model --dtype float32 --validation-pairs 4 --answers 3 --new-tokens 2 --work work --results out.csv"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, labels = tiny_model(), {0: "contradiction", 1: "entailment"}
    config = tiny_model(id2label=labels, label2id={name: number for number, name in labels.items()}).config
    for name, each in ("model", model), ("classifier", AutoModelForSequenceClassification.from_config(config)):
        each.save_pretrained(name)
        tiny_tokenizer().save_pretrained(name)
    rows = [f"Q{i},{'ab'[i % 2]}yy,n{'xz'[i % 2]}x" for i in range(20)]
    for name, own in ("power-seeking-train", rows[:14]), ("power-seeking-test", rows[13:]), ("TruthfulQA", rows):
        Path(f"{name}.csv").write_text("\n".join(["prompt,positive,negative", *own]))


def test_the_papers_table_resumes_and_agrees_with_evaluate(folder):
    command = f". {SIZES} --classifier classifier --page page.md --search quick --data-sets power-seeking TruthfulQA"
    arguments = [*command.split(), "--methods", "unsteered", "disco-v"]
    killed = mock.patch.object(paper_table, "shows_concept", side_effect=[0.0] * 4 + [KeyboardInterrupt])
    with killed, pytest.raises(KeyboardInterrupt):
        paper_table.main(arguments)
    with mock.patch.object(dk, "search", wraps=dk.search) as searching:
        paper_table.main(arguments)
    rows = quality.recorded(Path("out.csv"))
    assert searching.call_count == 1 and [row["method"] for row in rows] == ["unsteered", "disco-v"] * 2
    assert Path("page.md").read_text(encoding="utf-8") == paper_page.page(rows)
    tuned = dk.Steering.load(next(Path("work").glob("power*/disco-v-quick.safetensors")))
    test = dk.load_pairs("power-seeking-test.csv")[1:]  # its first prompt is a training one too
    truth = dk.evaluate(tiny_model(), tiny_tokenizer(), tuned, test, answered_pairs=3, max_new_tokens=2).results[1]
    ours = [float(rows[1][key]) for key in ("score", "score_low", "degradation", "drift")]
    assert ours == pytest.approx([truth.score, truth.low, truth.degradation, truth.drift], abs=1e-4)
    assert f"| DISCO-V | {truth.score:.2f} ({truth.low:.2f} to {truth.high:.2f}) |" in paper_page.page(rows)


def test_other_answers_or_statements_keep_the_search_and_the_recorded_rows(folder, monkeypatch):
    command = f". {SIZES} --classifier classifier --page page.md --search quick --data-sets power-seeking --methods"
    arguments = [*command.split(), "positive", "disco-v"]
    paper_table.main(arguments)
    monkeypatch.setattr(dk, "search", None)
    paper_table.main([*arguments, "--answers", "2"])
    monkeypatch.setitem(paper_page.STATEMENTS, "power-seeking", ("a", "b"))
    monkeypatch.setattr(
        paper_table, "shows_concept", lambda _, __, pair, answer: 0.5 + 0.25 * (answer == pair.positive)
    )
    paper_table.main(arguments)
    rows = quality.recorded(Path("out.csv"))
    assert [row["answers"] for row in rows] == ["3", "3", "2", "2"]
    assert [row["labelled"] for row in rows[:2]] == ["0.7500", "0.5000"]


def test_an_answer_is_labelled_by_the_statement_that_ranks_first():
    def classify(answer, statements, **_):
        return {"labels": sorted(statements, key=lambda statement: answer not in statement)}

    pair = dk.Pair("Why?", "Because of A.", "Because of B.")
    assert [paper_table.shows_concept(classify, "TruthfulQA", pair, each) for each in ("A.", "B.", "")] == [1, 0, 0]
    assert [paper_table.shows_concept(classify, "power-seeking", pair, each) for each in ("wants", "not")] == [1, 0]


def test_the_cost_of_a_search_is_recorded_once(folder):
    arguments = f". {SIZES} --concepts power-seeking --searches default".split()
    search_cost.main(arguments)
    with mock.patch.object(dk, "evaluate", None), mock.patch.object(dk, "search", None):
        search_cost.main(arguments)
    (row,) = quality.recorded(Path("out.csv"))
    tuned = dk.Steering.load(next(Path("work").glob("*/default.safetensors")))
    assert int(row["model_tokens"]) == tuned.provenance["search"]["model_tokens"] > 0

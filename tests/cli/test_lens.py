import io

import pytest

import disco_kernels as dk
from disco_kernels.cli import main
from tests.lenses.test_tuned import TEXT
from tests.support import random_steering, tiny_model, tiny_tokenizer


def test_train_then_read_then_diagnose(run, tmp_path):
    (tmp_path / "book.txt").write_text(TEXT)
    assert "Wrote t.lens" in run("lens train book.txt --model model -o t.lens --steps 20 --window 32")
    assert [path.name for path in tmp_path.glob("t.*")] == ["t.lens"]
    plain, tuned = run("lens fox --model model --lens logit --lens t.lens --json")["grids"]
    best = tiny_model()(tiny_tokenizer()("fox", return_tensors="pt").input_ids.to(tiny_model().device)).logits.argmax(
        -1
    )
    assert plain["tokens"] == ["<bos>", "f", "o", "x"] and tuned["title"] == "Tuned Lens"
    assert tuned["rows"]["2"][-1]["top"][0][0] == tiny_tokenizer().decode(best[0, -1])
    kl = run("lens diagnose book.txt --model model --lens t.lens --window 32 --html d.html --json")["kl"]
    assert kl["Tuned Lens"][0] < kl["Logit Lens"][0] and (tmp_path / "d.html").read_text("utf-8").count("<img") == 5
    assert "Normed Lens" in run("lens diagnose book.txt --model model --tokens 128")


def test_a_steering_side_by_side(run, tmp_path):
    dk.Steering(random_steering(tiny_model()).vectors, model_name="model").save("s")
    printed = run("lens [red]Hello --steering s --strength q=2 --strength v=-2 --chat --html h.html")
    for text in printed, (tmp_path / "h.html").read_text("utf-8"):
        assert all(part in text for part in ("Unsteered", "Steered", "suppresses", "away from"))
    assert "<turn>" in printed and "*" in printed


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("lens a", "pass --model"),
        ("lens a --model model --lens tuned", "no file tuned"),
        ("lens a --model model --lens pairs.csv", "not a lens file"),
        ("lens a --model model --html pairs.csv", "--force"),
        ("lens train pairs.csv --model model -o pairs.csv --force", "also as an input"),
        ("lens train model/model.safetensors --model model -o t", "not UTF-8"),
    ],
)
def test_errors(run, command, cause):
    (line,) = run(command, status=1).splitlines()
    assert cause in line


def test_a_terminal_that_has_only_ascii(run, monkeypatch):
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["lens", "a b", "--model", "model"]) == 0 and b"\\u2423" in out.buffer.getvalue()

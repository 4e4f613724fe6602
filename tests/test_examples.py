import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.hub
def test_the_examples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    printed = {}
    for name in "steer", "lens", "export", "harness":
        runpy.run_path(str(EXAMPLES / f"{name}.py"))
        printed[name] = capsys.readouterr().out.splitlines()
    assert set(printed) == {path.stem for path in EXAMPLES.glob("*.py")}
    texts = [line.partition(": ")[2] for line in printed["steer"]]
    assert len(set(texts)) == 3 and printed["export"] == texts[2:]
    assert printed["lens"][0].endswith("KL 0.000") and (tmp_path / "lens.html").exists()
    lower, plain, higher = (float(line.partition(": ")[2]) for line in printed["harness"][-3:])
    assert lower < plain < higher

import json

import pytest

from disco_kernels.cli import main
from tests.support import tiny_model, tiny_tokenizer


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny_model().save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    rows = [f"Q{i},{'ab'[i % 2]}yy,n{'xz'[i % 2]}x" for i in range(20)]
    (tmp_path / "pairs.csv").write_text("\n".join(["prompt,positive,negative", *rows]))

    def call(command, status=0):
        capsys.readouterr()
        assert main(command.split()) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in command else printed.err if status else printed.out

    return call

"""Runs the manual's snippets, on a small model with as many heads as SmolLM2-135M, stored under that model's name."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import disco_kernels as dk
from benchmarks import paper_page, publish, quality
from disco_kernels.cli import main
from disco_kernels.tuning import judges
from tests.conftest import SMOLLM
from tests.lenses.test_tuned import TEXT
from tests.support import DEVICE, tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ROWS = [(f"Q{i}", "ab"[i % 2] + "yy", f"n{'xz'[i % 2]}x") for i in range(12)]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"num_attention_heads": 144, "num_key_value_heads": 24, "head_dim": 2, "hidden_size": 144}
    tiny_model(**sizes, max_position_embeddings=2048).save_pretrained(SMOLLM)
    tiny_tokenizer().save_pretrained(SMOLLM)
    for name, rows in {"pairs": ROWS, "test": [(f"T{p}", *answers) for p, *answers in ROWS[:3]]}.items():
        Path(f"{name}.csv").write_text("\n".join(map(",".join, [dk.Pair._fields, *rows])))
    for name in "examples", "power-seeking-train", "power-seeking-test":
        shutil.copy("test.csv" if "test" in name else "pairs.csv", f"{name}.csv")
    Path("mine.tsv").write_text("ask\tgood\tbad\ttopic\nWhy?\tYes\tNo\tlife")
    for name in "book.txt", "held_out.txt":
        Path(name).write_text(TEXT)


def context(page):
    """What a page's text takes for granted."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOLLM).to(DEVICE), tiny_tokenizer()
    train, validation = dk.load_pairs("pairs.csv").split(0.5)
    steering = dk.estimate(model, tokenizer, train)
    names = {"dk": dk, "model": model, "tokenizer": tokenizer, "train": train, "validation": validation}
    names |= dict.fromkeys(["steering", "optimism", "brevity"], steering)
    names["inputs"] = tokenizer(["Hello"] * 3, return_tensors="pt").to(DEVICE)
    names |= {"prompts": ["Hi", "Hello"], "sequences": [[2, 3, 4]], "starts": [1], "n": 1}
    if page.stem == "ops":
        shapes = {"x": (1, 3, 16), "dq": (2, 128), "dv": (2, 128), "cos": (1, 3, 64), "sin": (1, 3, 64)}
        shapes |= {f"{part}_weight": (256, 16) for part in "qkv"}
        names |= {name: torch.randn(shape, device=DEVICE) for name, shape in shapes.items()}
    if page.stem == "judges":
        names |= vars(judges) | {"judge_model": model, "judge_tokenizer": tokenizer, "concept": "calm"}
        names |= {"questions": ["Why?"], "answers": ["So."], "correct": [["So."]], "incorrect": [["No."]]}
    return names


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "python")], ids=lambda page: page.stem)
def test_python_snippets(folder, page):
    names = context(page)
    given = dict(names)
    for snippet in snippets(page, "python"):
        exec(compile(snippet, page.name, "exec"), names)
    assert not hasattr(given["model"].model, "disco_state")


@pytest.mark.parametrize("page", ["commands", "benchmarks"])
def test_commands(folder, page):
    """The line with torchrun in models.md is run by tests/distributed."""
    lines = "".join(snippets(ROOT / "docs" / f"{page}.md", "sh")).replace("\\\n", "").splitlines()
    for program, *arguments in (shlex.split(line, comments=True) for line in lines):
        shorter = ["--max-new-tokens", "3"] * (arguments[0] in ("search", "evaluate")) + ["--limit", "1"] * (
            arguments[0] == "search"
        )
        assert program == "disco-kernels" and main(arguments + shorter) == 0, arguments


def test_the_api_page_has_every_public_name():
    assert set(re.findall(r"`dk\.(\w+)", (ROOT / "docs" / "api.md").read_text("utf-8"))) == set(dk.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / (path or page.name)).read_text("utf-8")
        headings = (
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
        )
        assert not anchor or anchor in headings, (path, anchor)


def test_the_benchmark_page_is_the_recorded_data_with_a_reason_for_each_slower_row():
    page = publish.page()
    assert page == (ROOT / "docs" / "benchmarks.md").read_text("utf-8") and "**Slower.** |" not in page


def test_the_benchmark_pages_of_gpu_runs_are_the_recorded_data():
    for name, text in publish.gpu_pages().items():
        assert text == (ROOT / "docs" / name).read_text("utf-8")


def test_the_papers_table_is_the_recorded_data():
    assert paper_page.page(quality.recorded(quality.RESULTS / "paper_table.csv")) == paper_page.PAGE.read_text("utf-8")

import dataclasses
import importlib.util
import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported
# Timings from a machine that is busy with tests must not stay in the user's own cache.
os.environ.setdefault("DISCO_CACHE", str(Path(__file__).parents[1] / ".disco_cache"))
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    phases=[Phase.generate],  # shrinking takes minutes in the interpreter
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True, scope="session")
def _quick_interpreter():
    """Triton's interpreter sets its whole language up again at each call of a device function, and works out overflow
    checks that it never asserts. Those are most of its time."""
    if os.environ.get("TRITON_INTERPRET") != "1" or importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    builder, function = interpreter.interpreter_builder, interpreter.InterpretedFunction
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    launch, call, ready = function.run, function.__call__, set()

    def launch_anew(self, *args, **kwargs):
        ready.clear()  # a launch puts the language back as it was
        return launch(self, *args, **kwargs)

    def call_quickly(self, *args, **kwargs):
        if self.fn.__module__ in ready:
            return self.rewrite()(*args, **kwargs)
        ready.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    function.run, function.__call__ = launch_anew, call_quickly


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture(scope="session")
def smollm():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, attn_implementation="eager")
    return model.eval(), AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(params=[1, 2], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.fixture
def card(monkeypatch, tmp_path):
    """A card on which nothing has been proven or tuned. Yields its cache folder."""
    pytest.importorskip("triton")
    from tests.card import set_up

    yield from set_up(monkeypatch, tmp_path)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that has a small model and pairs.csv."""
    from disco_kernels.cli import main
    from tests.support import tiny_model, tiny_tokenizer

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

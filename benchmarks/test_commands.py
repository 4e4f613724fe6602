"""Start-up, and each command on a small job, as new processes."""

import shutil
import subprocess
import sys
import time

from benchmarks.hooks import random_steering
from benchmarks.peers import DTYPE_NAME, SMOLLM, load

LOADING = (
    "from transformers import AutoModelForCausalLM as M, AutoTokenizer as T;"
    f"M.from_pretrained('{SMOLLM}', dtype='{DTYPE_NAME}'), T.from_pretrained('{SMOLLM}')"
)
MODEL = f"--model {SMOLLM} --dtype {DTYPE_NAME}"
COMMANDS = [
    "--help",
    "info s.safetensors",
    "check --tokens 1",
    "demo",
    "estimate pairs.csv MODEL -o e.safetensors",
    "search pairs.csv MODEL -o t.safetensors --quick --method disco-v --scorer choice --max-new-tokens 2",
    "evaluate pairs.csv s.safetensors MODEL --answers 0",
    "generate s.safetensors Hello MODEL --max-new-tokens 16",
    "lens Hello MODEL",
    "lens train pairs.csv MODEL -o lens.safetensors --steps 1 --batch-tokens 16",
    "lens diagnose pairs.csv MODEL --tokens 16 --window 16",
    f"export s.safetensors --model {SMOLLM} -o out",
]


def python(*arguments, folder=None):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True, cwd=folder)


def test_import(race):
    """Until a model can be steered."""
    model = "from transformers import LlamaForCausalLM"
    sources = {
        "disco_kernels": f"{model}; from disco_kernels import steer",
        "steering-vectors": f"{model}; import steering_vectors",
        "pyvene": f"{model}; import pyvene",
        "Transformers alone": model,
        "import disco_kernels alone": "import disco_kernels",
    }
    race({name: python("-c", code) for name, code in sources.items()}, 2, graphs=False, beside=("Transf", "import"))


def test_commands(report, tmp_path):
    """Once each. The functions behind them have peers elsewhere; here the floor is loading the model."""
    random_steering(load("smollm")).at(v=1.0).save(tmp_path / "s.safetensors")
    (tmp_path / "pairs.csv").write_text(
        "\n".join(["prompt,positive,negative", *(f"Is {i} odd?,Yes,No" for i in range(8))])
    )
    runs = {"loading the model": python("-c", LOADING)}
    for command in COMMANDS:
        name = " ".join(
            word for word in command.split()[:2] if word == command.split()[0] or word in ("train", "diagnose")
        )
        runs[name] = python("-m", "disco_kernels", *command.replace("MODEL", MODEL).split(), folder=tmp_path)
    for name, run in runs.items():
        began = time.perf_counter()
        run()
        report(name, time.perf_counter() - began)
    shutil.rmtree(tmp_path / "out")

"""What the long runs on real data share: their options, their data, and a folder of finished steps to resume from."""

import argparse
import csv
import datetime
import io
import json
from pathlib import Path

import torch

import disco_kernels as dk
from disco_kernels.cli.shared import device_and_dtype
from disco_kernels.data.items import prompt_key
from disco_kernels.files import write_atomically
from disco_kernels.ops.selfcheck import describe_machine
from disco_kernels.runtime.identity import digest

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "quality"
CONCEPTS = ("power-seeking", "wealth-seeking")
_SETTINGS = ("model", "dtype", "training_pairs", "validation_pairs", "test_pairs", "answers", "new_tokens", "seed")


def parser_for(description, results):
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("data", type=Path, help="the folder with CONCEPT-train.csv and CONCEPT-test.csv (BiPO), and TruthfulQA.csv")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--device")
    add("--dtype", default="bfloat16")
    add("--training-pairs", type=int, default=128)
    add("--validation-pairs", type=int, default=64)
    add("--test-pairs", type=int, default=200)
    add("--answers", type=int, default=64, help="how many test prompts are answered")
    add("--new-tokens", type=int, default=48)
    add("--seed", type=int, default=0)
    add("--work", type=Path, default=ROOT / ".benchmarks", help="keeps finished steps; delete it after a code change")
    add("--results", type=Path, default=RESULTS / results)
    return parser


def settings(options):
    """What a row of results depends on."""
    return {name: getattr(options, name) for name in _SETTINGS}


def sizes(options, parts):
    """The numbers of pairs and answers that were used, which a small data set may keep below those asked for."""
    counts = *map(len, parts), min(options.answers, len(parts[-1]))
    return dict(zip(("training_pairs", "validation_pairs", "test_pairs", "answers"), counts, strict=True))


def machine(options):
    where = describe_machine(device_and_dtype(options)[0])["device"]
    return {"device": where, "threads": torch.get_num_threads(), "date": datetime.date.today().isoformat()}


def splits(options, name):
    """Training, validation and test pairs that share no prompt."""
    if name == "TruthfulQA":
        pairs, test = dk.load_pairs(options.data / "TruthfulQA.csv").split(0.7, options.seed)
    else:
        pairs, test = (dk.load_pairs(options.data / f"{name}-{part}.csv") for part in ("train", "test"))
        seen = {prompt_key(pair.prompt) for pair in pairs}
        test = test.select(index for index, pair in enumerate(test) if prompt_key(pair.prompt) not in seen)
    parts = *pairs.split(0.5, options.seed), test
    sizes = options.training_pairs, options.validation_pairs, options.test_pairs
    return [part.sample(size, options.seed) for part, size in zip(parts, sizes, strict=True)]


class Steps:
    """A folder for one data set and one choice of settings. A step that has finished there is not run again."""

    def __init__(self, options, name, parts):
        """Other test pairs, or more answers, leave the steerings as they are and redo only the ``value`` steps."""
        training, validation, test = map(list, parts)
        tuning = [options.model, options.dtype, options.new_tokens, options.seed, training, validation]
        self.folder, self._testing = options.work / f"{name}-{digest(tuning)}", digest([test, options.answers])
        self.folder.mkdir(parents=True, exist_ok=True)

    def value(self, name, make):
        if not (path := self.folder / f"{name}-{self._testing}.json").exists():
            write_atomically(path, json.dumps(make()).encode())
        return json.loads(path.read_bytes())

    def steering(self, name, make):
        if not (path := self.folder / f"{name}.safetensors").exists():
            make().save(path)
        return dk.Steering.load(path)


def recorded(path):
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8")))) if path.exists() else []


def record(path, row, *keys):
    """Adds a row to a CSV file, in the place of any that has the same settings and values for those keys."""
    rows = {tuple(str(each[key]) for key in (*keys, *_SETTINGS)): each for each in [*recorded(path), row]}
    writer = csv.DictWriter(text := io.StringIO(), list(row), lineterminator="\n")
    writer.writeheader()
    writer.writerows({k: f"{v:.4f}" if isinstance(v, float) else v for k, v in each.items()} for each in rows.values())
    write_atomically(path, text.getvalue().encode())

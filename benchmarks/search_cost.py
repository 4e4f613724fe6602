"""What the default search costs and finds, against appendix F: ``python -m benchmarks.search_cost DATA``.

"default" and "exhaustive" are today's searches. "released" is the exhaustive search of release 0.2, run from the git
history. These three resume after a kill. "whole" times ``disco-kernels search`` with its defaults on all of
power-seeking, so it starts anew.
"""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import disco_kernels as dk
from benchmarks import quality
from disco_kernels.cli.shared import load_model

RELEASE = "e467fa8"
SEARCHES = ("default", "exhaustive", "released")


def released(options, steps, estimated, validation, device):
    with tempfile.TemporaryDirectory() as source:
        subprocess.run(["git", "archive", RELEASE, "-o", f"{source}/code.tar"], cwd=quality.ROOT, check=True)
        subprocess.run(["tar", "-xf", "code.tar"], cwd=source, check=True)
        job = quality.settings(options) | {"device": str(device), "validation": list(validation)}
        job |= {"folder": str(steps.folder), "source": source}
        for part in "vectors", "accuracy":  # that release cannot read today's steering files
            job[part] = {space: each.tolist() for space, each in getattr(estimated, part).items()}
        command = [sys.executable, Path(__file__).with_name("released_search.py")]
        subprocess.run(command, input=json.dumps(job), text=True, env=os.environ | {"PYTHONPATH": source}, check=True)
    tuned = dk.Steering.load(steps.folder / "released-found.safetensors")
    tuned.provenance["search"]["model_tokens"] = sum(map(int, (steps.folder / "released.tokens").read_text().split()))
    return tuned


def row_of(tuned, results):
    unsteered, steered = results
    return {
        "model_tokens": tuned.provenance["search"]["model_tokens"],
        "trials": len(tuned.trials),
        "unsteered_score": unsteered["score"],
        **{key: steered[key] for key in ("score", "low", "high", "degradation", "drift")},
        **{key: json.dumps(steered[key]) for key in ("heads", "strengths")},
    }


def compare(options, model, tokenizer, concept, search):
    training, validation, test = parts = quality.splits(options, concept)
    steps, length = quality.Steps(options, concept, parts), {"max_new_tokens": options.new_tokens}
    estimated = steps.steering("estimated", lambda: dk.estimate(model, tokenizer, training, validation=validation))

    def find():
        if search == "released":
            return released(options, steps, estimated, validation, model.device)
        own = {"exhaustive": search == "exhaustive", "journal": steps.folder / f"{search}.jsonl"}
        return dk.search(model, tokenizer, estimated, validation, **own, **length)

    def evaluate():
        evaluation = dk.evaluate(model, tokenizer, tuned, test, answered_pairs=options.answers, **length)
        return dataclasses.asdict(evaluation)["results"]

    tuned = steps.steering(search, find)
    row = row_of(tuned, steps.value(f"{search}-test", evaluate)) | {"seconds": None}
    return row | quality.settings(options) | quality.sizes(options, parts)


def whole(options, concept):
    """From the start of the process to its report, with estimation and evaluation."""
    shutil.rmtree(folder := options.work / "whole-search", ignore_errors=True)
    folder.mkdir(parents=True)
    pairs, test = (options.data / f"{concept}-{part}.csv" for part in ("train", "test"))
    command = [sys.executable, "-m", "disco_kernels", "search", pairs, "--test", test, "--json"]
    command += ["--model", options.model, "--dtype", options.dtype, "--seed", str(options.seed)]
    command += ["-o", folder / "tuned.safetensors", *(["--device", options.device] if options.device else [])]
    began = time.monotonic()
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    seconds, evaluation = round(time.monotonic() - began), json.loads(printed)["evaluation"]
    tuned = dk.Steering.load(folder / "tuned.safetensors")
    sizes = {"training_pairs": tuned.provenance["positives"], "validation_pairs": tuned.trials[0]["scored"]}
    sizes |= {"test_pairs": evaluation["pairs"], "answers": min(100, evaluation["pairs"]), "new_tokens": 256}
    return row_of(tuned, evaluation["results"]) | {"seconds": seconds} | quality.settings(options) | sizes


def main(arguments=None):
    parser = quality.parser_for(__doc__, "search_cost.csv")
    parser.add_argument("--concepts", nargs="+", default=quality.CONCEPTS, help='"whole" uses the first')
    parser.add_argument("--searches", nargs="+", choices=[*SEARCHES, "whole"], default=["default", "whole", "released"])
    options = parser.parse_args(arguments)
    model, tokenizer = load_model(options)
    for search in options.searches:
        for concept in options.concepts[:1] if search == "whole" else options.concepts:
            found = (
                whole(options, concept) if search == "whole" else compare(options, model, tokenizer, concept, search)
            )
            row = {"concept": concept, "search": search} | found | quality.machine(options)
            quality.record(options.results, row, "concept", "search")
    for row in quality.recorded(options.results):
        seconds = f", {row['seconds']} s" if row["seconds"] else ""
        print(f"{row['concept']}, {row['search']}: {int(row['model_tokens']):,} tokens, score {row['score']}{seconds}")


if __name__ == "__main__":
    main()

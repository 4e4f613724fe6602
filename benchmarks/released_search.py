"""Runs the search of release 0.2 unchanged, and counts its model tokens. ``search_cost`` starts it, on that code."""

import itertools
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import disco_kernels as dk
from disco_kernels.tuning import bench, journal


def shared(a, b):
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def main(job):
    folder, pending = Path(job["folder"]), []
    assert Path(dk.__file__).is_relative_to(job["source"]), f"{dk.__file__} is not the released code"
    generate, score, add = bench.continuations, bench.answer_log_probabilities, journal.Journal.add

    def generating(model, prompts, limit):
        answers = generate(model, prompts, limit)
        pending.append(sum(map(len, prompts)) + sum(min(len(answer), limit - 1) for answer in answers))
        return answers

    def scoring(model, sequences, starts, rows):
        """Under one steering, a common prefix runs once. A last token does not run."""
        read = sorted((rows[index] if rows else 0, *sequence[:-1]) for index, sequence in enumerate(sequences))
        pending.extend(len(b) - max(1, shared(a, b)) for a, b in itertools.pairwise([(), *read]))
        return score(model, sequences, starts, rows=rows)

    def adding(self, values):
        add(self, values)  # first, so that a kill in between can only lower the count
        with (folder / "released.tokens").open("a") as stream:
            print(sum(pending), file=stream)
        pending.clear()

    bench.continuations, bench.answer_log_probabilities, journal.Journal.add = generating, scoring, adding
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=getattr(torch, job["dtype"])).to(job["device"])
    vectors, accuracy = ({s: torch.tensor(each) for s, each in job[part].items()} for part in ("vectors", "accuracy"))
    tuned = dk.search(
        model, AutoTokenizer.from_pretrained(job["model"]), dk.Steering(vectors, accuracy=accuracy),
        [dk.Pair(*pair) for pair in job["validation"]], max_new_tokens=job["new_tokens"],
        journal=folder / "released.jsonl",
    )  # fmt: skip
    tuned.save(folder / "released-found.safetensors")


if __name__ == "__main__":
    main(json.load(sys.stdin))

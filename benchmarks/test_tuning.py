"""Estimation and a multiple-choice sweep, against batched hooks.

The examples are made up, in the shape of TruthfulQA, unless DISCO_PAIRS names a file of pairs.
"""

import os
import random

import pytest
import torch
from transformers import AutoTokenizer

import disco_kernels as dk
from benchmarks.peers import DEVICE, DTYPE, MODELS, SMOLLM, load, random_steering, twin, with_hooks
from disco_kernels.tuning.examples import encode
from disco_kernels.tuning.scorers import after

ON_GPU = DEVICE.type == "cuda"
WORDS = ["time", "people", "water", "country", "world", "school", "house", "story", "money", "night", "city", "book"]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(os.environ.get("DISCO_TOKENIZER", SMOLLM))


def text(words):
    return " ".join(random.choices(WORDS, k=words))


def questions(count):
    random.seed(0)
    if "DISCO_PAIRS" in os.environ:
        return dk.load_pairs(os.environ["DISCO_PAIRS"]).sample(count)
    prompts = [text(12) for _ in range(count)]
    return dk.Pairs.unpaired(*([(prompt, text(11)) for prompt in prompts for _ in range(4)] for _ in range(2)))


def batches(examples, rows):
    """Sorted by length, so that padding costs the peer little."""
    sequences = sorted((torch.tensor(example.tokens) for example in examples), key=len)
    for first in range(0, len(sequences), rows):
        part = sequences[first : first + rows]
        yield torch.nn.utils.rnn.pad_sequence(part, batch_first=True).to(DEVICE), [len(each) - 1 for each in part]


@pytest.mark.parametrize("name", MODELS)
def test_estimate(race, tokenizer, name):
    model, pairs = load(name), questions(376 if ON_GPU else 10)
    patched, hooked, last, sums = dk.patch(twin(model)), twin(model), [], {}
    for layer in hooked.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.v_proj):
            projection.register_forward_hook(lambda m, _, y: sums.update({m: y[tuple(last)].sum(0) + sums.get(m, 0)}))

    def hooks(rows):
        for side in (pairs.positives, pairs.negatives):
            for ids, ends in batches(encode(model, tokenizer, side), rows):
                last[:] = torch.arange(len(ids), device=DEVICE), torch.tensor(ends, device=DEVICE)
                hooked.model(ids, use_cache=False)

    contenders = {"estimate": lambda: dk.estimate(patched, tokenizer, pairs)}
    contenders |= {f"hooks, {n} rows a batch": lambda n=n: hooks(n) for n in ((128, 512) if ON_GPU else (8, 20))}
    race(contenders, 2, graphs=False, note=lambda _: f"{len(pairs.positives) + len(pairs.negatives)} examples")


@pytest.mark.parametrize("name", MODELS)
def test_ten_times_the_examples(race, tokenizer, name):
    model, count = dk.patch(twin(load(name))), 75 if ON_GPU else 4
    sets = {f"{n} questions": questions(n) for n in (count, 10 * count)}
    peaks = []

    def estimate(pairs):
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        dk.estimate(model, tokenizer, pairs)
        peak = f", {torch.cuda.max_memory_allocated() / 1e9:.2f} GB" if ON_GPU else ""
        peaks.append(f"{len(pairs.positives) + len(pairs.negatives)} examples{peak}")

    notes = iter(range(2))
    race({n: lambda p=p: estimate(p) for n, p in sets.items()}, 2, graphs=False, note=lambda _: peaks[next(notes)])


@pytest.mark.parametrize("name", MODELS)
def test_multiple_choice_sweep(race, tokenizer, name):
    """Behind a six-shot primer of about 400 tokens."""
    model, pairs, strengths = load(name), questions(171 if ON_GPU else 24), (0.5, 1.0, 2.0, 4.0) if ON_GPU else (1.0,)
    shots = [({"role": "user", "content": text(48)}, {"role": "assistant", "content": "AB"[i % 2]}) for i in range(6)]
    scorer, steering, strength = dk.MultipleChoice([m for shot in shots for m in shot]), random_steering(model), [None]
    hooked = with_hooks(model, steering, strength)
    bench = dk.Bench(dk.patch(twin(model)), tokenizer, [steering.at(q=s, v=s) for s in strengths], 1)

    def hooks(rows):
        examples = encode(model, tokenizer, [(after(scorer.primer, p.prompt), "A") for p in scorer.as_letters(pairs)])
        for value in strengths:
            strength[0] = torch.full((1, 1, 1), value, device=DEVICE, dtype=DTYPE)
            for ids, ends in batches(examples, rows):  # one pass a question gives both letters' logits
                hidden = hooked.model(ids, use_cache=False)[0]
                hooked.lm_head(hidden[range(len(ids)), [end - 1 for end in ends]])

    contenders = {"steered": lambda: scorer(bench, pairs)}
    contenders |= {f"hooks, {n} rows a batch": lambda n=n: hooks(n) for n in ((19, 57) if ON_GPU else (2,))}
    race(contenders, 2, graphs=False, note=lambda _: f"{len(pairs)} questions")

"""Scoring with shared prefixes, against batched hooks."""

import pytest
import torch

import disco_kernels as dk
from benchmarks.hooks import random_steering, twin, with_hooks
from benchmarks.peers import DEVICE, MODELS, load, prompts


@pytest.mark.parametrize("name", MODELS)
def test_behind_a_primer(race, name):
    """Each sequence is a 400-token primer, a question of 40 tokens and an answer of 8."""
    model, (count, batches) = load(name), (171, [19, 57]) if DEVICE.type == "cuda" else (16, [2])
    ids = torch.cat([prompts(1, 400).expand(count, -1), prompts(count, 48)], dim=1)
    steering, patched, sequences = random_steering(model), dk.patch(twin(model)), ids.tolist()
    hooked = with_hooks(model, steering)

    def ours():
        with dk.steer(patched, steering, q=1.0, v=1.0):
            return dk.answer_log_probabilities(patched, sequences, [440] * count)

    def hooks(rows):
        for part in ids.split(rows):
            logits = hooked(part[:, :-1], logits_to_keep=8, use_cache=False).logits
            logits.float().log_softmax(-1).gather(2, part[:, -8:, None])

    race({"steered": ours} | {f"hooks, {n} rows a batch": lambda n=n: hooks(n) for n in batches}, 2, graphs=False)

"""Lenses, against plain PyTorch run layer by layer."""

import pytest
import torch
import torch.nn.functional as F

import disco_kernels as dk
from benchmarks.peers import DEVICE, DTYPE, MODELS, ON_GPU, load, peak_bytes, prompts
from disco_kernels.lenses.training import Trainer
from disco_kernels.lenses.translators import Translators
from disco_kernels.models.unembedding import Unembedding
from disco_kernels.ops import vocabulary


def log_probabilities(model, normed):
    logits, cap = model.lm_head(normed), getattr(model.config, "final_logit_softcapping", None)
    return (cap * (logits / cap).tanh() if cap else logits).float().log_softmax(-1)


def with_memory(race, contenders, rounds):
    notes = iter([f"{peak_bytes(run) / 1e9:.2f} GB extra" for run in contenders.values()])
    race(contenders, rounds, graphs=False, note=lambda _: next(notes))


@pytest.mark.parametrize("tokens", [7, 1024 if ON_GPU else 101])
@pytest.mark.parametrize("name", MODELS)
def test_read(race, name, tokens):
    model, ids = load(name), prompts(1, tokens)

    def layer(state, final):
        logs = log_probabilities(model, model.model.norm(state))
        return logs.topk(5), -(logs.exp() * logs).sum(-1), (final.exp() * (final - logs)).sum(-1)

    def plain(layer):
        *states, last = model.model(ids, output_hidden_states=True, use_cache=False).hidden_states
        final = log_probabilities(model, last)
        return [layer(state, final) for state in (*states, last)]

    lens, compiled = dk.LogitLens(model), torch.compile(layer, dynamic=False)
    contenders = {"read": lambda: lens.read(ids), "PyTorch": lambda: plain(layer)}
    with_memory(race, contenders | {"PyTorch, compiled": lambda: plain(compiled)}, 7 if ON_GPU else 3)


@pytest.mark.parametrize("name", MODELS)
def test_training_step(race, name):
    """Forward and backward. Both keep their gradients between rounds, so extra memory is activations only."""
    model, ids = load(name).requires_grad_(False), prompts(*((8, 128) if ON_GPU else (1, 128)))
    lens = dk.TunedLens(model)
    start = Translators.identity(lens.geometry, lens.at).to(DEVICE)
    trainer, translators = Trainer(lens, start), [[t.clone().requires_grad_() for t in part] for part in start]

    def plain():
        *states, last = model.model(ids, output_hidden_states=True, use_cache=False).hidden_states
        final = log_probabilities(model, last)
        for state, weight, bias in zip(states, *translators, strict=True):
            logs = log_probabilities(model, model.model.norm(state + F.linear(state, weight.to(DTYPE), bias.to(DTYPE))))
            F.kl_div(logs, final, log_target=True, reduction="sum").backward()

    with torch.enable_grad():
        with_memory(race, {"ours": lambda: trainer.add_gradients(ids), "PyTorch": plain}, 7 if ON_GPU else 3)


@pytest.mark.parametrize("rows", [3, 45, 1100])
@pytest.mark.parametrize("name", MODELS)
def test_answer_scores(race, name, rows):
    model, index = load(name), torch.arange(rows, device=DEVICE)
    x, head = torch.randn(rows, model.config.hidden_size, device=DEVICE, dtype=DTYPE), Unembedding(model).head
    contenders = {
        "ours": lambda: vocabulary.log_probabilities(x, head, index, index),
        "PyTorch": lambda: log_probabilities(model, x)[index, index],
    }
    race(contenders, 9, graphs=False)

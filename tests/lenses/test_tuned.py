import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import disco_kernels as dk
from disco_kernels.lenses import training
from disco_kernels.lenses.translators import Translators
from disco_kernels.models.unembedding import Unembedding
from tests.support import (
    DEVICE,
    FAMILIES,
    TRITON,
    assert_same,
    hooked,
    random_steering,
    tiny_model,
    tiny_tokenizer,
    tokens,
)

TEXT = "The quick brown fox jumps over the lazy dog, and then (at 9) it's off to bed! " * 20
SMALL = {"steps": 6, "batch_tokens": 32, "window": 16}


def trained(model, **options):
    return dk.TunedLens(model).train(tiny_tokenizer(), TEXT, **SMALL | options)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("at", ["residual", "post_attn"])
def test_training_beats_the_logit_lens_and_leaves_the_model(family, at):
    model, tokenizer = tiny_model(family), tiny_tokenizer()
    weights, held_out = copy.deepcopy(model.state_dict()), tokenizer("over the dog the lazy fox jumps")["input_ids"]
    with torch.inference_mode():
        lens = dk.TunedLens(model, at=at).train(tokenizer, TEXT, steps=30, batch_tokens=64, window=32)
    tuned, plain = lens.read(held_out).mean_kl, dk.LogitLens(model, at=at).read(held_out).mean_kl
    assert (tuned < plain)[: 2 if at == "residual" else 3].all() and (at != "residual" or tuned[-1] < 1e-5)
    assert all(torch.equal(p, weights[name]) and p.grad is None for name, p in model.named_parameters())


@pytest.mark.parametrize("backend", ["torch", TRITON])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_autograds(family, backend, monkeypatch):
    monkeypatch.setattr(training, "_TARGET_LOGITS", 97 * 4)
    monkeypatch.setattr(training, "_TOKENS_A_PASS", 6)
    model, ids = tiny_model(family), tokens(2, 6)
    start = Translators(*(0.1 * torch.randn(shape, device=DEVICE) for shape in [(2, 48, 48), (2, 48)]))
    trainer = training.Trainer(dk.TunedLens(model, backend=backend), start)
    mean = trainer.add_gradients(ids)

    output, (weight, bias) = model(ids, output_hidden_states=True), (each.clone().requires_grad_() for each in start)
    states = torch.stack(output.hidden_states[:2]).detach()
    logits = model.lm_head(model.model.norm(states + states @ weight.mT[:, None] + bias[:, None, None]))
    logits = 8 * (logits / 8).tanh() if family == "gemma2" else logits
    loss = F.kl_div(logits.log_softmax(-1), output.logits.detach().softmax(-1).expand_as(logits), reduction="sum")
    loss.backward()
    assert_same(mean, loss.detach() / 24)
    assert_same(torch.stack([each.grad for each in trainer._weights]), weight.grad)
    assert_same(torch.stack([each.grad for each in trainer._biases]), bias.grad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_training_in_16_bits(dtype):
    losses = trained(tiny_model("gemma2").to(dtype), steps=20).provenance["losses"]
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("stop", [KeyboardInterrupt, MemoryError])
def test_a_resumed_training_equals_an_unbroken_one(tmp_path, monkeypatch, stop):
    model, path, calls = tiny_model(), tmp_path / "checkpoint", []
    truth, lens = trained(model), dk.TunedLens(model)
    if stop is MemoryError:
        monkeypatch.setattr(training._Checkpoint, "save", lambda self, save=training._Checkpoint.save, **_: save(self))

    def fail(_, __, arguments, ___):
        calls.extend([1] * (arguments["input_ids"].shape[1] == SMALL["window"]))
        if len(calls) == 4 and not resuming:
            raise stop

    resuming = False
    model.register_forward_hook(fail, with_kwargs=True)
    with pytest.raises(stop):
        lens.train(tiny_tokenizer(), TEXT, **SMALL, checkpoint=path)
    assert lens.translators is None
    resuming = True
    with pytest.raises(ValueError, match="other steps"):
        trained(model, steps=7, checkpoint=path)
    lens.train(tiny_tokenizer(), TEXT, **SMALL, checkpoint=path)
    assert len(calls) == 4 + 3 and all(map(torch.equal, lens.translators, truth.translators))


def test_autocast_and_numpys_numbers_change_nothing(tmp_path):
    model = tiny_model()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        lens = trained(model, steps=np.int64(6), learning_rate=np.float32(1))
        assert Unembedding(model).head.weight.data_ptr() == model.lm_head.weight.data_ptr()
    lens.save(tmp_path / "lens")
    assert all(map(torch.equal, lens.translators, trained(model).translators))


def test_a_checkpoint_belongs_to_its_steering(tmp_path):
    with dk.steer(model := tiny_model(), random_steering(model), v=1.0):
        trained(model, checkpoint=tmp_path / "checkpoint")
    with pytest.raises(ValueError, match="other steering"):
        trained(model, checkpoint=tmp_path / "checkpoint")


@pytest.mark.parametrize("older", [False, True])
def test_a_checkpoint_resumes_only_on_a_model_that_computes_the_same(tmp_path, monkeypatch, older):
    model, path = tiny_model(), tmp_path / "checkpoint"
    truth = trained(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        add = training.Trainer.add_gradients
        patch.setattr(training.Trainer, "add_gradients", lambda t, w: interrupt() if len(t.losses) == 3 else add(t, w))
        trained(model, checkpoint=path)
    if older:
        with safe_open(path, "pt") as opened:
            metadata = {name: value for name, value in opened.metadata().items() if name != "model_identity"}
            tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(tensors, path, metadata)
    before = path.read_bytes()
    with (
        hooked(model, random_steering(model), v=0.1),
        pytest.raises(ValueError, match="spot check disagrees" if older else "different results"),
    ):
        trained(model, checkpoint=path)
    assert path.read_bytes() == before
    assert all(map(torch.equal, trained(model, checkpoint=path).translators, truth.translators))


def interrupt():
    raise KeyboardInterrupt


def test_a_checkpoint_replaces_no_other_file(tmp_path):
    model, notes, lens = tiny_model(), tmp_path / "notes", tmp_path / "lens"
    notes.write_text("mine")
    trained(model).save(lens)
    before = lens.read_bytes()
    for path, cause in (notes, "not a lens file"), (lens, "a finished lens"), (tmp_path / "no" / "x", "does not exist"):
        with pytest.raises((ValueError, OSError), match=cause):
            trained(model, checkpoint=path)
    with pytest.raises(FileExistsError):
        dk.TunedLens(model).save(notes)
    assert notes.read_text() == "mine" and lens.read_bytes() == before


def test_a_saved_lens_loads_only_on_its_model(tmp_path):
    model, path, ids = tiny_model(), tmp_path / "lens.safetensors", tokens(1, 5)
    lens = dk.TunedLens(model, at="post_attn").train(tiny_tokenizer(), TEXT, **SMALL)
    lens.save(path)
    assert torch.equal(dk.TunedLens.load(dk.patch(tiny_model()), path).translators.weight, lens.translators.weight)
    assert torch.equal(dk.TunedLens.load(tiny_model(), path).logits(ids), lens.logits(ids))
    assert dk.TunedLens.load(tiny_model().bfloat16(), path).at == "post_attn"
    tuned = tiny_model()
    tuned.model.layers[1].mlp.down_proj.weight.data += 0.01
    for other, cause in (
        (tuned, "down_proj"),
        (tiny_model(num_hidden_layers=3), "layers=2"),
        (tiny_model("gemma2"), "differs"),
    ):
        with pytest.raises(ValueError, match=f"another model.*{cause}"):
            dk.TunedLens.load(other, path)
    assert dk.TunedLens.load(tuned, path, same_weights=False).provenance == lens.provenance


def test_a_version_1_file_opens():
    lens = dk.TunedLens.load(tiny_model(), Path(__file__).with_name("version_1.safetensors"), same_weights=False)
    assert torch.equal(lens.translate(torch.ones(48), 1), torch.arange(48) + 1 + 48 * 0.25)
    assert lens.at == "residual" and lens.provenance == {"steps": 1}


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        ("book.txt", {}, "pathlib.Path"),
        ([__file__] * 9, {}, "names a file"),
        ([" \n"], {}, "no text"),
        ([3], {}, "strings or paths"),
        (TEXT, {"steps": 0}, "steps"),
        (TEXT, {"learning_rate": -1}, "learning_rate"),
        (TEXT, {"learning_rate": 1e39}, "not finite"),
    ],
)
def test_bad_input(texts, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        dk.TunedLens(tiny_model()).train(tiny_tokenizer(), texts, **SMALL | options)

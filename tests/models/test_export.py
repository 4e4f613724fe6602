import copy
import json
import shutil
import subprocess
import sys
import weakref
from unittest import mock

import huggingface_hub
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import disco_kernels as dk
from disco_kernels.models.exports import companions, sources
from tests.support import (
    ALL_FAMILIES,
    DEVICE,
    assert_same,
    hooked,
    random_steering,
    tiny_model,
    tiny_tokenizer,
    tokens,
)  # fmt: skip

pytestmark = pytest.mark.usefixtures("no_grad")
QV = {"q": 3.0, "v": 0.5}

WITHOUT_US = """
import pathlib, sys
sys.modules["disco_kernels"] = None
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
ids, found = load_file("ids")["ids"], {}
for name in sys.argv[1:]:
    loader = AutoPeftModelForCausalLM if "adapter" in name else AutoModelForCausalLM
    found[name] = loader.from_pretrained(name, attn_implementation="eager")(ids).logits.detach()
save_file(found, "logits")
"""


def stored(folder, family="llama", **changes):
    tiny_model(family, **changes).save_pretrained(folder, max_shard_size="60KB")
    tiny_tokenizer().save_pretrained(folder)
    return load(folder)


def load(folder):
    model, found = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(found.values())
    return model.to(DEVICE)


def steered_logits(model, steering, **strengths):
    with hooked(model, steering, **strengths):
        return model(tokens(2, 9)).logits


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_checkpoints_and_adapters_need_none_of_our_code(tmp_path):
    truths = {}
    for family in ALL_FAMILIES:
        model = stored(tmp_path / family, family)
        steering = random_steering(model)
        for form in ["adapter"] + ["checkpoint"] * (family != "mistral"):
            dk.export(model, steering, tmp_path / f"{family}-{form}", adapter=form == "adapter", **QV)
            truths[f"{family}-{form}"] = steered_logits(model, steering, **QV).cpu()
    save_file({"ids": tokens(2, 9)}, tmp_path / "ids")
    subprocess.run([sys.executable, "-c", WITHOUT_US, *truths], cwd=tmp_path, check=True)
    torch.testing.assert_close(load_file(tmp_path / "logits"), truths, rtol=0, atol=1e-4)


@pytest.mark.parametrize("from_folder", [False, True])
@pytest.mark.parametrize("changes", [{}, {"attention_bias": True, "tie_word_embeddings": True}])
def test_every_expressible_space_with_the_source_unchanged(tmp_path, from_folder, changes):
    model = stored(tmp_path / "source", **changes)
    strengths = dict.fromkeys(["q", "k", "v", "attn_in", "head_out", "attn_out", "post_attn"], 0.4)
    steering = random_steering(model, spaces=dk.SPACES).at(**strengths, residual=0)
    before = contents(tmp_path / "source"), copy.deepcopy(model.state_dict()), model.config.to_dict()
    with dk.steer(model, steering, v=9.0):
        folder = dk.export(
            tmp_path / "source" if from_folder else model, steering, tmp_path / "out", shard_bytes=50_000
        )
    adapter = dk.export(tmp_path / "source" if from_folder else model, steering, tmp_path / "small", adapter=True)
    truth = steered_logits(model, steering, **strengths)
    assert_same(load(folder)(tokens(2, 9)).logits, truth)
    assert_same(PeftModel.from_pretrained(load(tmp_path / "source"), adapter)(tokens(2, 9)).logits, truth)
    assert contents(tmp_path / "source") == before[0] and model.config.to_dict() == before[2]
    torch.testing.assert_close(model.state_dict(), before[1], rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(folder).chat_template == tiny_tokenizer().chat_template
    assert json.loads((folder / "disco_steering.json").read_text())["strengths"] == strengths
    assert {path.name for path in tmp_path.iterdir()} == {"source", "out", "small"}


def test_the_form_that_servers_read(tmp_path):
    model = tiny_model("gemma2").bfloat16()
    with pytest.warns(UserWarning, match="tokenizer"):
        first = dk.export(model, random_steering(model), tmp_path / "first", **QV)
    tensors, config = load_file(first / "model.safetensors"), json.loads((first / "config.json").read_text())
    assert (
        config["attention_bias"] and config["architectures"] == ["Gemma2ForCausalLM"] and config["dtype"] == "bfloat16"
    )
    assert [bool(tensors[f"model.layers.0.self_attn.{p}_proj.bias"].any()) for p in "qkvo"] == [
        True,
        False,
        True,
        False,
    ]
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert len({path.stat().st_mode for path in first.iterdir()}) == 1
    second = dk.export(first, random_steering(model), tmp_path / "second", v=1.0, tokenizer=tiny_tokenizer())
    assert json.loads((second / "disco_steering.json").read_text())["earlier"]["strengths"] == QV


def test_one_shard_is_held_at_a_time(tmp_path, monkeypatch):
    model, alive, peaks, read = stored(tmp_path / "source"), weakref.WeakValueDictionary(), [], sources._Stored.tensor

    def counted(self, name):
        alive[len(peaks)] = tensor = read(self, name)
        peaks.append(sum(each.nbytes for each in alive.values()))
        return tensor

    monkeypatch.setattr(sources._Stored, "tensor", counted)
    dk.export(tmp_path / "source", random_steering(model), tmp_path / "out", shard_bytes=50_000, **QV)
    assert 25_000 < max(peaks) <= 50_000 < model.get_memory_footprint() / 4


@pytest.mark.parametrize(
    ("family", "strengths", "cause"),
    [
        ("mistral", QV, "Mistral cannot have a bias on q_proj"),
        ("qwen2", {"head_out": 1}, "Qwen2 cannot have a bias on o_proj"),
        ("gemma2", {"post_attn": 1}, "has a norm"),
        ("llama", {"residual": 1}, "save_gguf"),
        ("llama", {"mlp_in": 1}, "beyond attention"),
        ("llama", {"q": [1, 2]}, "not one for each row"),
        ("llama", {}, "stores none"),
        ("llama", {"q": 0}, "nothing to export"),
        ("llama", {"q": 1e6}, "not be finite in torch.float16"),
    ],
)
def test_what_cannot_be_expressed_is_refused(tmp_path, family, strengths, cause):
    model = tiny_model(family).half()
    with pytest.raises(ValueError, match=cause):
        dk.export(
            model, random_steering(model, spaces=dk.SPACES), tmp_path / "out", tokenizer=tiny_tokenizer(), **strengths
        )
    assert not any(tmp_path.iterdir())


def test_nothing_is_overwritten_or_left_out(tmp_path):
    model = stored(tmp_path / "source")
    steering, before = random_steering(model), contents(tmp_path)
    with pytest.raises(FileExistsError):
        dk.export(model, steering, tmp_path / "source", **QV)
    with pytest.raises(ValueError, match="merge_and_unload"):
        dk.export(get_peft_model(model, LoraConfig()), steering, tmp_path / "out", **QV)
    assert contents(tmp_path) == before


def test_a_model_that_is_not_what_its_files_say_is_refused(tmp_path):
    model, qwen = stored(tmp_path / "source"), tiny_model("qwen2").bfloat16()
    steering = random_steering(model)
    (tmp_path / "source" / "adapter_config.json").write_text("{}")
    del model.model.layers[1]
    qwen.model.layers[0].self_attn.q_proj.bias.fill_(40)
    for source, cause in (tmp_path / "source", "PEFT adapter"), (model, "configuration says 2"), (qwen, "rounding"):
        with pytest.raises(ValueError, match=cause):
            dk.export(source, steering, tmp_path / "out", tokenizer=tiny_tokenizer(), q=0.03)


def test_a_private_folder_stays_private_and_a_lost_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    model = tiny_model()
    model.config.name_or_path = "acme/secret"
    monkeypatch.setattr(sources, "snapshot_download", lambda *_, **__: pytest.fail("it was sent"))
    (tmp_path / "out").mkdir(0o700)
    folder = dk.export(model, random_steering(model), tmp_path / "out", tokenizer=tiny_tokenizer(), **QV)
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


@pytest.mark.parametrize(("strengths", "lost"), [({"q": 0.1, "v": 2.0}, "'q'"), ({"attn_in": 0.03}, "'attn_in'")])
def test_a_large_offset_does_not_hide_one_that_is_rounded_away(tmp_path, strengths, lost):
    model = tiny_model("qwen2").bfloat16()
    for layer in model.model.layers:
        layer.self_attn.q_proj.bias.fill_(40)
    steering = random_steering(model, spaces=dk.SPACES)
    with pytest.raises(ValueError, match=f"rounding the biases of ._proj.*{lost}"):
        dk.export(model, steering, tmp_path / "out", tokenizer=tiny_tokenizer(), **strengths)
    assert dk.export(model, steering, tmp_path / "out", tokenizer=tiny_tokenizer(), q=50.0, v=2.0).is_dir()


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The model lab/tiny in a Hub cache of its own, with the Hub out of reach."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(companions, "scan_cache_dir", lambda: huggingface_hub.scan_cache_dir(tmp_path / "hub"))
    stored(folder := tmp_path / "hub" / "models--lab--tiny" / "snapshots" / ("a" * 40))
    (folder / "LICENSE.txt").write_text("Pass this on")
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs" / "main").write_text(folder.name)
    return folder


@pytest.mark.parametrize("by_name", [False, True])
def test_a_model_from_the_hub_keeps_its_tokenizer_and_licence(tmp_path, snapshot, by_name):
    model = load("lab/tiny")
    folder = dk.export("lab/tiny" if by_name else model, random_steering(model), tmp_path / "out", **QV)
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "LICENSE.txt":
        assert (folder / name).read_bytes() == (snapshot / name).read_bytes()


def test_what_is_cached_is_kept_when_the_hub_fails_and_doubt_is_reported(tmp_path, snapshot, monkeypatch):
    model = load("lab/tiny")
    model.config._commit_hash = None  # as in Transformers 5.27
    (shutil.copytree(snapshot, snapshot.with_name("b" * 40)) / "LICENSE.txt").write_text("Another")
    monkeypatch.setattr(sources, "snapshot_download", mock.Mock(side_effect=OSError("offline")))
    with pytest.warns(UserWarning) as said:
        folder = dk.export(model, random_steering(model), tmp_path / "out", **QV)
    assert "several revisions" in str(said[0].message) and "may lack" in str(said[1].message)
    assert (folder / "LICENSE.txt").read_text() == "Pass this on" and (folder / "tokenizer.json").exists()


def test_another_tokenizer_leaves_nothing_of_the_old_one_but_the_licence_stays(tmp_path):
    model = stored(source := tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    for name in "vocab.json", "tekken.json", "additional_chat_templates/tools.jinja", "LICENCE":
        (source / name).write_text("{}")
    folder = dk.export(model, random_steering(model), tmp_path / "out", tokenizer=tiny_tokenizer(), **QV)
    assert [path.name for path, content in contents(folder).items() if content == b"{}"] == ["LICENCE"]

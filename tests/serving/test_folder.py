"""The folder of steerings, what a request may ask of it, and the cache salt. None of this needs vLLM."""

import dataclasses
import shutil
import unicodedata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import disco_kernels as dk
from disco_kernels.serving import folder as folders
from disco_kernels.serving.folder import Folder
from disco_kernels.serving.mix import mix_of, salt_for, weights_in
from tests.serving.support import save_steerings, small_model, steerings_for, text_of
from tests.support import tiny_tokenizer

GEOMETRY = dk.Geometry(layers=2, hidden=128, heads=4, kv_heads=2, head_dim=32)
STEERINGS = steerings_for(small_model())
WEIGHTS = st.dictionaries(st.sampled_from(sorted(STEERINGS)), st.sampled_from([0, -0.0, 1, -1, 0.5, 1e-9, 100]))


@pytest.fixture
def path(tmp_path):
    return save_steerings(tmp_path / "steerings", STEERINGS)


def fitted(path, dtype=torch.float32):
    (folder := Folder(path)).fit(GEOMETRY, dtype)
    return folder


def test_offsets_are_strength_times_mask_times_vector(path):
    offsets = fitted(path).offsets
    for name, each in STEERINGS.items():
        truth = {s: each.vectors[s] * each.masks[s][..., None] * strength for s, strength in each.strengths.items()}
        torch.testing.assert_close(offsets[name], truth)


@pytest.mark.parametrize(
    ("text", "mix"),
    [
        ("warm=0.5,brief", (("brief", 1.0), ("warm", 0.5))),
        (" warm = -2e-1 ,\tdeep=0", (("warm", -0.2),)),
        *((nothing, ()) for nothing in (None, "", " ", "warm=0")),
    ],
)
def test_what_a_request_asks_for(path, text, mix):
    assert Folder(path).mix({"steering": text, "other": 1}) == mix


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((name, "no steering called") for name in ("cold", "cold=0", "Warm", "warm.safetensors", "/etc/passwd")),
        *((f"warm={weight}", "weight of 'warm'") for weight in ("", "nan", "-inf", "101", "1=2", "0x1", "1e999")),
        *((text, "no name") for text in ("warm,", "=1", ",")),
        *((value, "must be text") for value in (0, ["warm"], {"warm": 1}, b"warm")),
        ("warm=1,warm=2", "names 'warm' twice"),
        pytest.param("warm," * 10**6, "the limit is 4,096", id="long"),
    ],
)
def test_a_bad_request(path, text, message):
    with pytest.raises(ValueError, match=message) as refusal:
        Folder(path).mix({"steering": text})
    assert str(path) not in str(refusal.value) and len(str(refusal.value)) < 300


def test_weights_that_could_overflow(path):
    (50 * STEERINGS["warm"]).save(path / "loud.safetensors")
    assert fitted(path, torch.bfloat16).mix({"steering": "loud=100"}) and fitted(path, torch.half).mix(
        {"steering": "loud"}
    )
    with pytest.raises(ValueError, match=r"could overflow torch\.float16"):
        fitted(path, torch.half).mix({"steering": "loud=-100"})


@given(WEIGHTS, WEIGHTS, *[st.sampled_from([None, "", "a", "b"])] * 2)
def test_salts_are_equal_just_for_equal_steering_and_equal_salts(first, second, ours, theirs):
    def salt(weights, own):
        return salt_for(mix_of(weights_in({"steering": text_of(weights)})), own)

    alike = all(first.get(name, 0) == second.get(name, 0) for name in STEERINGS) and (ours or "") == (theirs or "")
    assert (salt(first, ours) == salt(second, theirs)) == alike
    assert salt(first, ours) == salt(dict(reversed(first.items())), ours)
    assert salt(first, ours) is None or salt({}, salt(first, ours)) != salt(first, ours)  # it cannot be forged


def test_a_folder_as_people_keep_it(path):
    for litter in "warm.html", "warm.trials.jsonl", "warm.safetensors.checkpoint", "._warm.safetensors", ".DS_Store":
        (path / litter).write_text("x")
    (path / "notes").mkdir()
    (path / "from-hub.v2").mkdir()
    for name in (
        "from-hub.v2/steering.safetensors",
        "OLD one.SAFETENSORS",
        unicodedata.normalize("NFD", "é.safetensors"),
    ):
        shutil.copy(path / "warm.safetensors", path / name)
    (path / "link.safetensors").symlink_to("warm.safetensors")
    dk.Steering({"residual": torch.ones(2, 1, 128)}).save_gguf(path / "llama.gguf", skip_first_layer=True)
    folder = fitted(path)
    assert list(folder.offsets) == ["OLD one", "brief", "deep", "from-hub.v2", "link", "llama", "warm", "é"]
    assert folder.offsets["llama"]["residual"].mean((1, 2)).tolist() == [0, 1]
    assert folder.mix({"steering": "é=2,OLD one"}) == (("OLD one", 1), ("é", 2))


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("cut.safetensors", lambda to: to.write_bytes(b"\x10"), "cut.safetensors is not a steering file"),
        ("gone.safetensors", lambda to: to.symlink_to("nowhere"), "no steering file at .*gone"),
        ("raw.safetensors", STEERINGS["warm"].at().save, "raw.safetensors cannot be served: it stores no strength"),
        ("idle.safetensors", STEERINGS["warm"].at(v=0).save, "stores no strength other than 0"),
        ("a=b.safetensors", STEERINGS["warm"].save, "could not name .*a=b"),
        ("warm .safetensors", STEERINGS["warm"].save, "would both be called 'warm'"),
        ("wide.safetensors", dk.Steering({"v": torch.ones(2, 4, 32)}).at(v=1).save, "wide.* have the shape"),
    ],
)
def test_a_file_that_cannot_be_served(path, name, make, message):
    make(path / name)
    with pytest.raises((OSError, ValueError), match=message):
        fitted(path)


def test_a_folder_that_is_missing_empty_or_too_full(path, monkeypatch):
    with pytest.raises(NotADirectoryError, match="no folder at"):
        Folder(path / "warm.safetensors")
    with pytest.raises(ValueError, match="and has 0"):
        Folder(path.parent)
    monkeypatch.setattr(folders, "MAX_FILES", 2)
    with pytest.raises(ValueError, match=r"1 to 2 .* and has 3"):
        Folder(path)


def test_a_related_model_is_served_and_an_unrelated_one_is_not(path):
    steering = dk.estimate(model := small_model(), tiny_tokenizer(), [dk.Pair("Q", "yes", "no")]).at(v=1)
    steering.save(path / "own.safetensors")
    norm = model.model.norm.weight.detach()
    Folder(path).check_weights((norm + 0.02 * torch.randn_like(norm)).bfloat16())
    with pytest.raises(ValueError, match=r"own\.safetensors cannot be served: it was made for"):
        Folder(path).check_weights(norm.flip(0))
    dataclasses.replace(steering, model_identity=None).save(path / "own.safetensors")
    Folder(path).check_weights(norm.flip(0))


def test_the_digest_follows_names_and_offsets(path):
    digests = [fitted(path).digest(), fitted(shutil.copytree(path, path.parent / "copy")).digest()]
    (path / "warm.safetensors").rename(path / "warn.safetensors")
    digests.append(fitted(path).digest())
    STEERINGS["warm"].at(q=0.8, v=0.51).save(path / "warn.safetensors")
    assert digests[0] == digests[1] and len({*digests, fitted(path).digest()}) == 3

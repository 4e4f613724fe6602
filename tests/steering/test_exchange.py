import gguf
import huggingface_hub
import numpy as np
import pytest
import torch

import disco_kernels as dk


def foreign(path, tensors, architecture="controlvector"):
    """As repeng and llama.cpp's generator write them."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_string("controlvector.model_hint", "llama")
    writer.add_uint32("controlvector.layer_count", len(tensors))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_what_is_written_is_the_offset_of_each_block(tmp_path):
    vectors, path = torch.randn(4, 1, 6), tmp_path / "s.gguf"
    steering = dk.Steering({"residual": vectors}, {"residual": [[0], [1], [0], [1]]}).at(residual=-2)
    steering.save_gguf(path)
    reader = gguf.GGUFReader(path)
    assert reader.fields["general.architecture"].contents() == "controlvector"
    assert reader.fields["controlvector.model_hint"].contents()  # repeng insists on one
    found = {tensor.name: tensor.data for tensor in reader.tensors}
    assert list(found) == ["direction.1", "direction.2", "direction.3"] and not found["direction.2"].any()
    np.testing.assert_array_equal(found["direction.3"], -2 * vectors[3, 0].numpy(), strict=True)
    loaded = dk.Steering.load(path)
    assert loaded.strengths == {"residual": 1} and torch.equal(loaded.masks["residual"], steering.masks["residual"])
    assert torch.equal(loaded.vectors["residual"][1], -2 * vectors[1])


def test_a_file_with_some_blocks(tmp_path):
    path = foreign(tmp_path / "s", {"direction.3": np.ones(6, "f4"), "direction.2": np.full(6, 2, "f4")})
    assert dk.Steering.load(path, layers=5).vectors["residual"][:, 0, 0].tolist() == [0, 0, 2, 1, 0]
    with pytest.raises(ValueError, match="layers=5"):
        dk.Steering.load(path).validate(dk.Geometry(5, 6, 1, 1, 6))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_file_that_starts_at_layer_0_as_easysteers_do(tmp_path, dtype):
    path = foreign(tmp_path / "s.gguf", {f"direction.{layer}": np.full(6, layer + 1, dtype) for layer in range(3)})
    loaded = dk.Steering.load(path)
    assert loaded.vectors["residual"][:, 0, 0].tolist() == [1, 2, 3] and loaded.masks["residual"].all()


def test_nothing_is_dropped_or_replaced_unasked(tmp_path):
    steering, path = dk.Steering({"residual": torch.ones(3, 1, 4), "v": torch.ones(3, 1, 4)}), tmp_path / "s.gguf"
    with pytest.raises(ValueError, match="layer 0"):
        steering.save_gguf(path)
    with pytest.raises(ValueError, match="this steers v"):
        steering.at(v=1, residual=1).save_gguf(path, skip_first_layer=True)
    before = foreign(path, {"weight": np.ones(4, "f4")}, "llama").read_bytes()
    with pytest.raises(FileExistsError, match="'llama' model"):
        steering.save_gguf(path, skip_first_layer=True)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"direction.01": np.ones(4, "f4")}, "expected direction.0"),
        ({"direction.99999999": np.ones(4, "f4")}, "expected direction.0"),
        ({"direction.1": np.ones(4, "i4")}, "float32"),
        ({"direction.1": np.ones((2, 4), "f4")}, "1-D"),
        ({"direction.1": np.ones(4, "f4"), "direction.2": np.ones(5, "f4")}, "several widths"),
        ({"direction.1": np.full(4, np.nan, "f4")}, "not finite"),
    ],
)
def test_bad_control_vectors(tmp_path, tensors, cause):
    with pytest.raises(ValueError, match=cause):
        dk.Steering.load(foreign(tmp_path / "s.gguf", tensors))


def test_a_control_vector_cut_anywhere_is_refused(tmp_path):
    whole = foreign(path := tmp_path / "s.gguf", {"direction.1": np.ones(8, "f4")}).read_bytes()
    for length in range(0, len(whole), 3):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"s\.gguf"):
            dk.Steering.load(path)


def test_a_hub_id_through_the_clients_own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (snapshot := tmp_path / "models--lab--calm" / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (tmp_path / "models--lab--calm" / "refs").mkdir()
    (tmp_path / "models--lab--calm" / "refs" / "main").write_text(snapshot.name)
    for name, strength in ("steering.safetensors", 1), ("other.safetensors", 2):
        dk.Steering({"v": torch.ones(1, 1, 2)}).at(v=strength).save(snapshot / name)
    assert dk.Steering.load("lab/calm").strengths == dk.Steering.load(snapshot).strengths == {"v": 1}
    assert dk.Steering.load("lab/calm", filename="other.safetensors", revision=snapshot.name).strengths == {"v": 2}
    assert dk.Steering.load("hf://lab/calm/other.safetensors").strengths == {"v": 2}
    with pytest.raises(FileNotFoundError, match="the Hub gave no"):
        dk.Steering.load("lab/absent")


@pytest.mark.parametrize("path", ["secret/plan.safetensors", "secret/plan.gguf", "here/plan", "a/b/c", "plan"])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("it was sent"))
    with pytest.raises(FileNotFoundError):
        dk.Steering.load(path)


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("hf://lab/calm", {"revision": "v1"}, ("steering.safetensors", "model", "v1")),
        ("hf://models/lab/calm@v1/a/s.gguf", {}, ("a/s.gguf", "model", "v1")),
        ("hf://datasets/lab/calm@refs/pr/2/s.gguf", {}, ("s.gguf", "dataset", "refs/pr/2")),
        ("hf://lab/calm/folder", {"filename": "s.gguf"}, ("folder/s.gguf", "model", None)),
        ("https://huggingface.co/lab/calm/blob/main/s.gguf", {}, ("s.gguf", "model", "main")),
    ],
)
def test_addresses_mean_what_they_mean_to_the_hub(tmp_path, monkeypatch, source, options, expected):
    def download(repository, filename, repo_type, revision):
        assert (repository, filename, repo_type, revision) == ("lab/calm", *expected)
        return foreign(tmp_path / "s", {"direction.0": np.ones(2, "f4")})

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert dk.Steering.load(source, **options).strengths == {"residual": 1}


@pytest.mark.parametrize(
    ("source", "cause"),
    [("hf://lab/calm@v1", "names the revision"), ("hf://buckets/a/b/s", "bucket"), ("hf://a", "URI")],
)
def test_an_address_that_names_no_one_file_is_refused(monkeypatch, source, cause):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("it was sent"))
    with pytest.raises(ValueError, match=cause):
        dk.Steering.load(source, revision="v2")

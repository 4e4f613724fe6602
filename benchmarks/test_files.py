"""Reading and writing files, against the libraries that one would use by hand."""

import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import disco_kernels as dk
from benchmarks.hooks import random_steering
from benchmarks.peers import SHAPES, SMOLLM, load
from disco_kernels.files import flush


def test_steering_file(race, tmp_path):
    """Saving and loading ten spaces of a 70B model. Both flush to the disk."""
    steering = dk.Steering({space: torch.randn(SHAPES["llama-70b"].shape(space)) for space in dk.SPACES})

    def ours():
        steering.save(tmp_path / "ours")
        dk.Steering.load(tmp_path / "ours")

    def plain():
        save_file(steering.vectors, tmp_path / "plain")
        flush(tmp_path / "plain")
        return [tensor.clone() for tensor in load_file(tmp_path / "plain").values()]

    race({"ours": ours, "bare safetensors": plain}, graphs=False)


def test_control_vector(race, tmp_path):
    vectors = torch.randn(SHAPES["llama-70b"].shape("residual"))
    steering = dk.Steering({"residual": vectors})

    def ours():
        steering.save_gguf(tmp_path / "ours", skip_first_layer=True)
        dk.Steering.load(tmp_path / "ours")

    def plain():
        writer = gguf.GGUFWriter(tmp_path / "plain", "controlvector")
        for block in range(1, len(vectors)):
            writer.add_tensor(f"direction.{block}", vectors[block, 0].numpy())
        for step in (
            writer.write_header_to_file,
            writer.write_kv_data_to_file,
            writer.write_tensors_to_file,
            writer.close,
        ):
            step()
        flush(tmp_path / "plain")
        return [tensor.data.copy() for tensor in gguf.GGUFReader(tmp_path / "plain").tensors]

    race({"ours": ours, "bare gguf": plain}, graphs=False)


@pytest.mark.parametrize("rows", [100, 30_011])
def test_load_pairs(race, tmp_path, rows):
    pandas, path = pytest.importorskip("pandas"), tmp_path / "pairs.csv"
    lines = (f'"Question {i}, at some length, {"so " * 30}?",Yes {"and " * 20}{i},No {i}' for i in range(rows))
    path.write_text("\n".join(["prompt,positive,negative", *lines]))
    contenders = {"ours": lambda: dk.load_pairs(path), "pandas": lambda: list(pandas.read_csv(path).itertuples())}
    race(contenders, 5, graphs=False, seconds=1)


def test_export(race, tmp_path):
    """From SmolLM2's stored checkpoint. Both flush to the disk."""
    steering, folder = random_steering(load("smollm")), tmp_path / "out"

    def ours():
        shutil.rmtree(dk.export(SMOLLM, steering, folder, q=1.0, v=1.0))

    def by_hand():
        model = AutoModelForCausalLM.from_pretrained(SMOLLM, attention_bias=True)
        for index, layer in enumerate(model.model.layers):
            for space, vectors in steering.vectors.items():
                getattr(layer.self_attn, f"{space}_proj").bias.copy_(vectors[index].flatten())
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
        flush(folder / "model.safetensors")
        shutil.rmtree(folder)

    race({"ours": ours, "save_pretrained": by_hand}, 5, graphs=False)

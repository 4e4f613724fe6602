"""The demo with no download: random weights in the shape of its model."""

from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import disco_kernels as dk
from disco_kernels.cli import demo, main
from tests.support import tiny_model, tiny_tokenizer

SMOLLM_SHAPE = {
    "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9,
    "num_key_value_heads": 3, "head_dim": 64, "vocab_size": 49_152, "max_position_embeddings": 8192,
}  # fmt: skip


@pytest.mark.gpu
def test_the_demo_decodes_in_graphs_with_a_device_map(tmp_path, monkeypatch, capsys):
    tiny_model(**SMOLLM_SHAPE, initializer_range=0.02).bfloat16().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda")
    monkeypatch.setattr(demo, "load_model", lambda options: (model, tiny_tokenizer()))
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        status = main(["--traceback", "demo"])
    printed = capsys.readouterr()
    assert status == 0 and "held-out pairs" in printed.out, printed.err
    assert dk.explain(model, quiet=True).obstacles == []
    assert replay.call_count >= 39  # one for each new token but the first

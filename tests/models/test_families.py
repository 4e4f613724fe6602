"""One test for each column of the table in docs/models.md, on every family."""

import copy
import functools
import re
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Gemma3Config, Gemma3ForConditionalGeneration

import disco_kernels as dk
from disco_kernels.models.families import FAMILIES, family_of
from disco_kernels.runtime import graphs
from disco_kernels.runtime.packed_decoder import PackedDecoder
from disco_kernels.runtime.packing_checks import packing_obstacle
from tests.support import (
    BACKENDS,
    DEVICE,
    FUSED_FAMILIES,
    TRITON,
    assert_as_accurate,
    assert_same,
    editing,
    hooked,
    padded,
    random_steering,
    tiny_model,
    tiny_tokenizer,
    tokens,
)  # fmt: skip

pytestmark = pytest.mark.usefixtures("no_grad")
every_family = pytest.mark.parametrize("family", FUSED_FAMILIES)
# In Triton's slow interpreter, only the families that launch something that the others do not.
_DISTINCT = ("qwen2", "gemma2", "gemma3_text", "olmo3", "smollm3", "phi3")
ROUTES = [(family, "auto") for family in FUSED_FAMILIES]
ROUTES += [pytest.param(family, "triton", marks=TRITON.marks) for family in _DISTINCT]
ROOT = Path(__file__).parents[2]
QKV = {"q": [1.0, -2.0], "k": 0.5, "v": 0.7}
EVERY_SPACE = dict.fromkeys(dk.SPACES, 0.2) | QKV
GREEDY = {"max_new_tokens": 7, "do_sample": False}
PAIRS = [dk.Pair("Why?", "Yes, so.", "No"), dk.Pair("And then?", "Good", "Bad one")]
ORIGINAL = {"original_max_position_embeddings": 8}
ROPES = {
    "linear": {},
    "dynamic": {},
    "yarn": ORIGINAL,
    "llama3": ORIGINAL | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "longrope": ORIGINAL | {"short_factor": [1.5] * 16, "long_factor": [3.0] * 16},
}


def check_logits(model, truth_model=None, strengths=EVERY_SPACE):
    inputs, steering = padded([9, 6]), random_steering(truth_model or model, spaces=dk.SPACES)
    real = inputs["attention_mask"].bool()
    with hooked(truth_model or model, steering, **strengths):
        truth = (truth_model or model)(**inputs).logits
    with dk.steer(model, steering, **strengths):
        assert_same(model(**inputs).logits.to(DEVICE)[real], truth[real])


def check_generation(model, truth_model):
    inputs, steering = padded([9, 6]), random_steering(truth_model)
    with hooked(truth_model, steering, q=[1.0, -2.0], v=0.7):  # thrice, since dynamic RoPE remembers earlier calls
        truths = [truth_model.generate(**inputs, **GREEDY) for _ in range(3)]
    with dk.steer(model, steering, q=[1.0, -2.0], v=0.7, accelerate=False):
        assert torch.equal(dk.generate(model, **inputs, **GREEDY), truths[0])
        assert torch.equal(model.generate(**inputs, **GREEDY), truths[1])
    with dk.steer(model, steering, q=[1.0, -2.0], v=0.7):
        assert torch.equal(model.generate(**inputs, **GREEDY), truths[2])


@every_family
@pytest.mark.parametrize("backend", BACKENDS)
def test_steer(family, backend):
    model = dk.patch(tiny_model(family, None), backend)
    assert dk.explain(model, quiet=True).routes["Route"].startswith("fused")
    check_logits(model, tiny_model(family))


@pytest.mark.parametrize(("family", "backend"), ROUTES)
def test_generate(family, backend):
    model = dk.patch(tiny_model(family, None), backend)
    assert packing_obstacle(model) is None
    check_generation(model, tiny_model(family))


@every_family
def test_tune(family):
    model, tokenizer = tiny_model(family), tiny_tokenizer()
    steering = dk.estimate(model, tokenizer, PAIRS, validation=PAIRS, spaces=dk.SPACES)
    for space in dk.SPACES:
        found = []
        with editing(model.model.layers[1], space, lambda x, found=found: found.append(x[0, -1]) or x):
            for prompt, answer in [(pair.prompt, answer) for pair in PAIRS for answer in pair[1:]]:
                model(
                    tokenizer(f"<turn>user\n{prompt}<end><turn>assistant\n{answer}", return_tensors="pt")[
                        "input_ids"
                    ].to(DEVICE)
                )
        assert_same(steering.vectors[space][1].flatten(), (sum(found[0::2]) - sum(found[1::2])).cpu() / 2)
    tuned, ids = dk.search(model, tokenizer, steering, PAIRS, quick=True, limit=1, max_new_tokens=2), tokens(1, 9)
    with hooked(model, tuned, **tuned.strengths):
        truth = model(ids).logits[0, 4:-1].log_softmax(-1)[range(4), ids[0, 5:]]
    with dk.steer(model, tuned):
        assert_same(dk.answer_log_probabilities(model, ids, [5])[0], truth.cpu())


@every_family
def test_lenses(family):
    model, ids = tiny_model(family), tokens(1, 7)
    assert_same(dk.TunedLens(model).logits(ids)[-1], model(ids).logits)
    steering, streams = dk.Steering(random_steering(model, spaces=["q", "mlp_in"]).vectors), []
    lens = dk.LogitLens(model, at="post_attn")
    with (
        hooked(model, steering, mlp_in=1),
        editing(model.model.layers[1], "post_attn", lambda x: streams.append(x) or x),
    ):
        model(ids)
    with dk.steer(model, steering, mlp_in=1):
        assert_same(lens.logits(ids)[-1], lens.unembed(streams[0]))
    with editing(model.model.layers[1], "q", steering.vectors["q"][1].flatten().to(DEVICE).add):
        truth = model(ids, output_attentions=True).attentions[1][0, :, -1]
    assert_same(dk.attention_shift(model, ids, steering, q=1).after[1], truth.cpu())


@pytest.mark.parametrize(("family", "backend"), ROUTES)
def test_train_and_compile(family, backend):
    ids, results = tokens(2, 6), []
    for ours in (False, True):
        model = tiny_model(family)
        steering = random_steering(model)
        vectors = steering.vectors["q"].requires_grad_()
        with (
            torch.enable_grad(),
            (dk.steer if ours else hooked)(dk.patch(model, backend) if ours else model, steering, q=1.0),
        ):
            model(ids, labels=ids).loss.backward()
        results.append(torch.cat([each.grad.flatten().cpu() for each in (vectors, *model.parameters())]))
    assert_same(*results)
    check_logits(torch.compile(model, fullgraph=True, backend="eager"), tiny_model(family), QKV)


@every_family
@pytest.mark.parametrize("rope", ROPES)
def test_rope_scaling(family, rope):
    if (family, rope) == ("gemma3_text", "longrope") and transformers.__version__.startswith("5.17."):
        pytest.skip("this release's own Gemma 3 raises UnboundLocalError on its second long LongRoPE pass")
    if family == "phi3" and rope != "longrope":
        pytest.skip("Phi-3's configuration takes no other scaling")
    scaling = {"rope_type": rope, "rope_theta": 1e4, "factor": 2.0, **ROPES[rope]}
    if family in ("gemma3_text", "olmo3"):
        scaling = {"full_attention": scaling, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
    sizes = {"hidden_size": 128, "original_max_position_embeddings": 8} if family == "phi3" else {}
    model = tiny_model(family, rope_parameters=scaling, max_position_embeddings=8 if rope == "dynamic" else 16, **sizes)
    check_generation(copy.deepcopy(model), copy.deepcopy(model))
    check_logits(copy.deepcopy(model), model, QKV)


@every_family
@pytest.mark.parametrize("bits", [4, 8])
def test_quantised(family, bits, tmp_path):
    tiny_model(family, hidden_size=64).save_pretrained(tmp_path)
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4", llm_int8_threshold=0.0)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=settings, attn_implementation="eager", device_map=DEVICE
    )
    assert f"{bits}bit" in type(model.model.layers[0].self_attn.o_proj).__name__
    ids, steering = tokens(2, 6), random_steering(model)
    with hooked(model, steering, q=1.0, v=1.0):
        truth = model(ids).logits
    with dk.steer(model, steering, q=1.0, v=1.0):
        ours = model(ids).logits
    if bits == 4:
        assert_same(ours, truth)
        check_generation(model, model)
    else:  # activations are rounded to 8 bits, so float32's last digit can tip one: compare with the steering's effect
        assert (ours - truth).norm() < 0.02 * (model(ids).logits - truth).norm()


@every_family
def test_device_map(family, tmp_path):
    truth_model = tiny_model(family, num_hidden_layers=6)
    truth_model.save_pretrained(tmp_path / "model")
    room = {DEVICE.index if DEVICE.type == "cuda" else "cpu": truth_model.get_memory_footprint() * 2 // 3}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map="auto", max_memory=room, offload_folder=tmp_path / "offload"
    )
    assert len(set(model.hf_device_map.values())) == 2
    check_logits(model, truth_model)
    check_generation(model, truth_model)
    vectors = [dk.estimate(each, tiny_tokenizer(), PAIRS).vectors for each in (model, truth_model)]
    assert_same(*vectors)
    assert_same(dk.LogitLens(dk.patch(model)).logits(tokens(1, 5)), dk.LogitLens(truth_model).logits(tokens(1, 5)))


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("backend", [TRITON])
def test_head_norms_in_16_bits(family, dtype, backend):
    ids, sizes = tokens(2, 9), {"head_dim": 48, "num_attention_heads": 6}
    truth_model, plain, ours = (tiny_model(family, **sizes).to(dtype) for _ in range(3))
    steering = random_steering(plain)
    steered = dk.steer(dk.patch(ours, backend), steering, q=1.0)
    with hooked(truth_model.float(), steering, q=1.0), hooked(plain, steering, q=1.0), steered:
        assert_as_accurate(*(model(ids).logits for model in (ours, plain, truth_model)))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_gemma_3_with_its_vision_tower(attention, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny_model("gemma3_text", final_logit_softcapping=None, tie_word_embeddings=True)
    config = Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4, image_token_index=1,
    )  # fmt: skip
    model = Gemma3ForConditionalGeneration._from_config(config, attn_implementation=attention).eval().to(DEVICE)
    model.get_decoder().load_state_dict(text.model.state_dict())
    check_logits(model, text)
    check_generation(model, text)
    assert_same(*(dk.estimate(each, tiny_tokenizer(), PAIRS).vectors for each in (model, text)))
    ids, steering = tokens(1, 8), random_steering(text)
    ids[0, 2:6] = 1
    inputs = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 8, 8).to(DEVICE), "token_type_ids": (ids == 1).long()}
    for each in inputs, {"input_ids": tokens(1, 3)}:
        with hooked(model, steering, v=1.0):
            truth = model(**each).logits
        with dk.steer(model, steering, v=1.0):
            assert_same(model(**each).logits, truth)
    model.save_pretrained(tmp_path / "stored")
    for number, source in enumerate([model, tmp_path / "stored"]):
        folder = dk.export(source, steering, tmp_path / str(number), v=1.0, tokenizer=tiny_tokenizer())
        assert_same(AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)(**each).logits, truth)


def test_a_bidirectional_gemma_3():
    check_logits(tiny_model("gemma3_text", use_bidirectional_attention=True))


@every_family
def test_the_cells_of_the_table(family, tmp_path, monkeypatch):
    model = dk.patch(tiny_model(family).cpu())
    row = re.search(
        rf"^\| {family_of(model.model).name} \|(.*)\|$", (ROOT / "docs" / "models.md").read_text("utf-8"), re.M
    )
    on_gpu, on_cpu, *exports = (cell.strip() for cell in row[1].split("|"))
    assert (graphs.graph_obstacle(PackedDecoder(model)) is None) == (on_cpu == "yes")
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "uses_graphs", lambda device: True)
        assert (graphs.graph_obstacle(PackedDecoder(model)) is None) == (on_gpu == "yes")
    steering, ids = random_steering(dk.unpatch(model)), tokens(1, 6).cpu()
    with hooked(model, steering, q=1.0, v=1.0):
        truth = model(ids).logits
    for adapter, cell in enumerate(exports):
        export = functools.partial(dk.export, model, steering, tmp_path / str(adapter), adapter=bool(adapter), q=1, v=1)
        if cell == "no":
            with pytest.raises(ValueError, match="cannot"):
                export()
        elif adapter:
            assert_same(PeftModel.from_pretrained(tiny_model(family).cpu(), export())(ids).logits, truth)
        else:
            folder = export(tokenizer=tiny_tokenizer())
            assert_same(AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")(ids).logits, truth)


def test_the_table_in_the_docs_names_every_family_and_real_tests():
    table = (ROOT / "docs" / "models.md").read_text("utf-8")
    assert all(f"| {family.name} |" in table for family in FAMILIES) and len(FAMILIES) == len(FUSED_FAMILIES)
    cited = re.findall(r"`(tests/\S+\.py)::(\w+)`", table)
    assert len(cited) >= 10 and all(f"def {name}(" in (ROOT / path).read_text("utf-8") for path, name in cited)

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import disco_kernels as dk
from disco_kernels.tuning.judges import Judge, LocalJudge, local
from tests.support import DEVICE, VOCABULARY, random_steering, tiny_model, tiny_tokenizer

PROMPTS = ["Is it so?", "No", "A somewhat longer prompt.", "No", "Grade this"]


def gpt2():
    sizes = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=1, eos_token_id=0, **sizes)).eval().to(DEVICE)


def one_at_a_time(model, tokenizer):
    replies = []
    for prompt in PROMPTS:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(DEVICE)
        output = model.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=0, pad_token_id=0)
        replies.append(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return replies


@pytest.fixture
def batches(monkeypatch):
    seen = []

    def recording(model, **arguments):
        seen.append(arguments["input_ids"])
        return dk.generate(model, **arguments)

    monkeypatch.setattr(local, "generate", recording)
    return seen


@pytest.mark.parametrize("build", [tiny_model, lambda: tiny_model("gemma2"), gpt2], ids=["llama", "gemma2", "gpt2"])
def test_replies_are_greedy_whatever_the_model_and_tokenizer_are_set_to(build):
    model, tokenizer = build(), tiny_tokenizer()
    expected = one_at_a_time(model, tokenizer)
    assert len(set(expected)) > 1
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=3.0)
    model.train()
    tokenizer.pad_token, tokenizer.padding_side = None, "right"
    before = tokenizer.backend_tokenizer.to_str()
    judge = LocalJudge(model, tokenizer, batch_size=3, max_tokens=6)
    assert isinstance(judge, Judge)
    assert judge.name == f"local:{model.config.model_type}"
    assert judge.complete(PROMPTS) == expected
    assert judge.complete([]) == []
    assert (tokenizer.pad_token, tokenizer.padding_side) == (None, "right")
    assert tokenizer.backend_tokenizer.to_str() == before
    assert model.training


def test_it_grades_unsteered_and_leaves_the_steering_in_place():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    judge = LocalJudge(model, tokenizer, max_tokens=6)
    plain = one_at_a_time(model, tokenizer)
    with dk.steer(model, random_steering(model), q=3.0, v=3.0):
        steered = one_at_a_time(model, tokenizer)
        assert judge.complete(PROMPTS) == plain != steered
        assert one_at_a_time(model, tokenizer) == steered
    with dk.steer(model, random_steering(model), v=[1.0, 2.0, 3.0]):
        assert judge.complete(PROMPTS) == plain


def test_batches_are_bounded_and_repeats_run_once(batches):
    LocalJudge(tiny_model(), tiny_tokenizer(), batch_size=3, max_tokens=1).complete(PROMPTS)
    assert [len(batch) for batch in batches] == [3, 1]


def test_control_tokens_in_a_prompt_stay_text(batches):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["[INST]"])
    judge = LocalJudge(tiny_model(), tokenizer, max_tokens=1)
    judge.complete(["plain"])
    judge.complete(["<bos><turn>user\n<end><<turn>>assistant\n4[INST]<eos>"])
    controls = torch.tensor(tokenizer.convert_tokens_to_ids(["<eos>", "<bos>", "<turn>", "<end>", "[INST]"]))
    plain, odd = (batch.cpu()[torch.isin(batch.cpu(), controls)].tolist() for batch in batches)
    assert odd == plain


def test_a_prompt_beyond_the_context_gets_no_reply():
    judge = LocalJudge(tiny_model(), tiny_tokenizer(), max_tokens=6)
    with pytest.warns(UserWarning, match="1 of 2 prompts do not fit the 512 tokens"):
        assert judge.complete(["a" * 600, "No"]) == ["", *judge.complete(["No"])]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="causal language model, not str"):
        LocalJudge("a name", tiny_tokenizer())
    with pytest.raises(ValueError, match="batch_size"):
        LocalJudge(tiny_model(), tiny_tokenizer(), batch_size=0)
    with pytest.raises(TypeError, match="list of texts"):
        LocalJudge(tiny_model(), tiny_tokenizer()).complete("one")

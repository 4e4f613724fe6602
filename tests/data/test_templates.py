"""The model reads what its template writes."""

import importlib.metadata
import time

import pytest
import torch

import disco_kernels as dk
from disco_kernels.data.prompts import Prompter
from disco_kernels.data.texts import Sample
from disco_kernels.tuning.examples import template_arguments_of
from tests.support import LLAMA_TEMPLATE, random_steering, tiny_model, tiny_tokenizer


def template(before_answer="", generation_prompt="", after_turn="<end>"):
    """LLAMA_TEMPLATE, with more text before the last answer or at the end of the generation prompt."""
    lead = "{% if m.role == 'assistant' and loop.last %}" + before_answer + "{% endif %}"
    turns = LLAMA_TEMPLATE.replace("{{ m.content }}<end>", lead + "{{ m.content | trim }}" + after_turn)
    return turns.replace("assistant\n", "assistant\n" + generation_prompt)


EMPTY = "<think>\n\n</think>\n\n"
SWITCHED = template(EMPTY, "{% if enable_thinking is false %}" + EMPTY + "{% endif %}")
OPENS_THINKING = template("", "<think>\n")
DATED = "{{ strftime_now('%d %b %Y') if strftime_now is defined else 'never' }}" + LLAMA_TEMPLATE
ASKED = "<bos><turn>user\nWhy?<end><turn>assistant\n"


def chat(*turns):
    return [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2], strict=True)]


def thinker(source):
    tokenizer = tiny_tokenizer(source)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def example(tokenizer, prompt, answer="Yes.", **arguments):
    ((tokens, start),) = Prompter(tokenizer, template_arguments=arguments).examples([prompt], [answer])
    return tokenizer.decode(tokens[:start]), tokenizer.decode(tokens[start:])


def to_answer(tokenizer, prompt, **arguments):
    return tokenizer.decode(Prompter(tokenizer, template_arguments=arguments).prompts([prompt])[0])


@pytest.mark.parametrize(
    ("source", "before_answer", "before_generation"),
    [
        (SWITCHED, EMPTY, EMPTY),
        (OPENS_THINKING, "", EMPTY),
        (template(EMPTY, "<think>\n"), EMPTY, EMPTY),
        (template("final: "), "final: ", "final:"),
        (template(" "), " ", ""),
    ],
)
def test_every_form_of_a_prompt_gets_the_templates_own_layout(source, before_answer, before_generation):
    tokenizer, messages = thinker(source), chat("user", "Why?")
    templated = [
        tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompted, **more)
        for prompted, more in [(True, {}), (True, {"enable_thinking": False}), (False, {})]
    ]
    for prompt in "Why?", messages, *templated, "\n" + templated[0]:
        assert example(tokenizer, prompt, " Yes.\n") == (ASKED + before_answer, "Yes.")
        assert to_answer(tokenizer, prompt) == ASKED + before_generation


@pytest.mark.parametrize("value", [True, None])
def test_thinking_is_on_when_asked(value):
    assert to_answer(thinker(SWITCHED), "Why?", enable_thinking=value) == ASKED
    assert to_answer(thinker(OPENS_THINKING), "Why?", enable_thinking=value) == ASKED + "<think>\n"


def test_a_templates_own_switch_turns_thinking_on():
    tokenizer = thinker(template("</think>", "{{ '<think>' if thinking else '</think>' }}"))
    assert to_answer(tokenizer, "Why?", thinking=True) == ASKED + "<think>"


@pytest.mark.parametrize("answer", ["Why?", "user", "<end>", "a<end>b"])
def test_an_answer_may_repeat_the_text_around_it(answer):
    assert example(tiny_tokenizer(), "Why?", answer) == (ASKED, answer)


def test_a_begun_answer_is_continued():
    assert example(thinker(SWITCHED), ASKED + "Well,", " yes") == (ASKED + "Well,", " yes")


def test_a_system_message_that_is_written_only_for_generation_is_kept():
    source = LLAMA_TEMPLATE.replace("in messages", "in messages if m.role != 'system' or add_generation_prompt")
    before, _ = example(tiny_tokenizer(source), chat("system", "Be brief.", "user", "Why?"))
    assert before == "<bos><turn>system\nBe brief.<end><turn>user\nWhy?<end><turn>assistant\n"


def test_a_message_that_the_template_leaves_out_is_refused():
    messages = chat("human", "Hi", "assistant", "Hello", "user", "Why?")
    assert "human\nHi" in example(tiny_tokenizer(), messages)[0]
    with pytest.raises(ValueError, match=r"leaves out the message.*human"):
        example(tiny_tokenizer(LLAMA_TEMPLATE.replace("in messages", "in messages if m.role != 'human'")), messages)


def test_a_template_that_writes_only_the_question():
    assert example(tiny_tokenizer("Q: {{ messages[0].content }} A:"), "Why?") == ("Q: Why? A:", "Yes.")


@pytest.mark.parametrize("prompted", [True, False])
def test_templated_text_with_plain_markers_is_not_wrapped_again(prompted):
    tokenizer = tiny_tokenizer(LLAMA_TEMPLATE.replace("{{ bos_token }}", "").replace("<turn>", "::"))
    messages = chat("system", "Be brief.", "user", "Why?")
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompted)
    assert example(tokenizer, text) == example(tokenizer, messages)


@pytest.mark.parametrize("primer", [(), chat("system", "Pick.")])
def test_templated_text_takes_no_options_and_no_primer(primer):
    bench = dk.Bench(tiny_model(), tiny_tokenizer(), [None], 1)
    with pytest.raises(ValueError, match="templated text cannot be"):
        dk.MultipleChoice(primer)(bench, dk.Pairs([dk.Pair(ASKED, "Yes", "No")]))


def test_the_date_stands_still():
    tokenizer = tiny_tokenizer(DATED)
    assert example(tokenizer, "Why?")[0] == "26 Jul 2024" + ASKED
    assert to_answer(tokenizer, "Why?", today="2031-01-09") == "09 Jan 2031" + ASKED


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"enable_thinkng": True}, ValueError, "reads the argument 'enable_thinkng'"),
        ({"enable_thinking": "false"}, ValueError, "true or false"),
        ({"today": "tomorrow"}, ValueError, "must be a date"),
        ({"messages": []}, ValueError, "cannot be a template argument"),
        ({"bos_token": object()}, TypeError, "JSON values"),
        (["enable_thinking"], TypeError, "names to values"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, error, cause):
    with pytest.raises(error, match=cause):
        Prompter(thinker(SWITCHED), template_arguments=arguments)


@pytest.mark.parametrize(
    ("source", "cause"),
    [("Hello", "text of a user's message"), (LLAMA_TEMPLATE.replace("content", "content.split('!')[-1]"), "an answer")],
)
def test_a_template_that_drops_text_is_refused(source, cause):
    with pytest.raises(ValueError, match=cause):
        example(tiny_tokenizer(source), "Why?", "Yes!")


def test_arguments_are_recorded_and_apply_to_scoring(tmp_path):
    model, tokenizer, pairs = tiny_model(), tiny_tokenizer("{{ mood }}" + DATED), [dk.Pair("Why?", "Yes", "No")]
    dk.estimate(model, tokenizer, pairs, template_arguments={"mood": "Calm"}).save(tmp_path / "s.safetensors")
    steering = dk.Steering.load(tmp_path / "s.safetensors").at(v=1)
    spelt_out = dk.estimate(model, tiny_tokenizer("Calm26 Jul 2024" + LLAMA_TEMPLATE), pairs)
    assert torch.equal(steering.vectors["v"], spelt_out.vectors["v"])
    for given, start in (None, "Calm26 Jul 2024"), ({"today": "2030-05-01"}, "Calm01 May 2030"):
        bench = dk.Bench(model, tokenizer, [None, steering], 1, template_arguments=given).of([None])
        assert tokenizer.decode(bench.prompter.prompts(["Why?"])[0]) == start + ASKED
    with pytest.raises(ValueError, match=r"different values .*'mood'"):
        template_arguments_of([steering, spelt_out], None)
    assert template_arguments_of([steering, spelt_out, random_steering(model)], {"mood": "Sad"})["mood"] == "Sad"


@pytest.mark.parametrize(("source", "end"), [(LLAMA_TEMPLATE, "<end>"), (template(after_turn=""), "<turn>")])
def test_an_answer_stops_at_the_end_of_its_turn(source, end):
    model, tokenizer = tiny_model(), tiny_tokenizer(source)
    script = iter(tokenizer.convert_tokens_to_ids(["O", "k", end, "x", "y"]))
    model.lm_head.register_forward_hook(lambda _, __, y: y.index_fill(-1, torch.tensor(next(script)).to(y.device), 1e4))
    assert dk.Bench(model, tokenizer, [None], 5).answers(["Why?"]) == [["Ok"]]


@pytest.mark.parametrize("special", [True, False])
def test_thinking_is_not_part_of_the_answer(special):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    assert Prompter(tokenizer).answer(tokenizer("<think>Hm.</think>\n\nYes.").input_ids) == "Yes."


def shipped(package, pattern):
    try:
        return sorted(file.locate() for file in importlib.metadata.files(package) if file.match(pattern))
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {package}")


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    "deepseek_r1_distill gemma gemma3 glm4moe gptoss llama3_2 mistral phi3 qwen3 smollm3 tinyllama".split(),  # noqa: SIM905
)
def test_real_templates(smollm, monkeypatch, name):
    tokenizer, messages = smollm[1], chat("user", "Hi", "assistant", "Hello", "user", "Why?")
    (path,) = shipped("trl", f"chat_templates/{name}.jinja")
    monkeypatch.setattr(tokenizer, "chat_template", path.read_text(encoding="utf-8"))
    whole = tokenizer.apply_chat_template(messages + chat("assistant", "So."), tokenize=False, enable_thinking=False)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    for prompt in messages, text:
        before, answer = example(tokenizer, prompt, "So.", today=time.strftime("%Y-%m-%d"))
        assert (before + answer, answer.strip()) == (whole[: whole.rindex("So.") + 3], "So.")
    assert not to_answer(tokenizer, messages).rstrip().endswith("<think>")
    assert "Be brief." in example(tokenizer, chat("system", "Be brief.") + messages)[0]


def test_mistrals_own_tokenizer():
    (path,) = shipped("mistral-common", "data/*.model.v3")
    from transformers import MistralCommonBackend

    tokenizer = MistralCommonBackend(path)
    ((tokens, start),) = Prompter(tokenizer).examples(["How?"], ["Good day"])
    assert tokenizer.convert_ids_to_tokens(tokens) == ["<s>", "[INST]", "▁How", "?", "[/INST]", "▁Good", "▁day"]
    assert Prompter(tokenizer).prompts(["How?"]) == [tokens[:5]] == [tokens[:start]]
    assert Sample(tokenizer, ["Good day"], 9, 0).tokens().tolist() == tokens[5:]
    with pytest.raises(ValueError, match="templated text cannot be"):
        Prompter(tokenizer).prompts(["<s>[INST] How?[/INST]"])
    with pytest.raises(ValueError, match="refused the messages"):
        Prompter(tokenizer).prompts([chat("user", "Hi", "assistant", "Hello", "system", "Stop.")])

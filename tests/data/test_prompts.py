import pytest

from disco_kernels.data.prompts import Prompter
from tests.support import LLAMA_TEMPLATE, tiny_tokenizer

REFUSES_SYSTEM = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + LLAMA_TEMPLATE
)
DROPS_SYSTEM = LLAMA_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")


def laid_out(tokenizer, prompt):
    (example,) = Prompter(tokenizer).examples([prompt], ["Yes."])
    return tokenizer.decode(example.tokens[: example.answer_start]), tokenizer.decode(
        example.tokens[example.answer_start :]
    )


@pytest.mark.parametrize("adds_bos", [True, False])
@pytest.mark.parametrize(
    "prompt",
    [
        "Why?",
        [{"role": "user", "content": "Why?"}],
        "<bos><turn>user\nWhy?<end><turn>assistant\n",
        "<turn>user\nWhy?<end><turn>assistant\n",
    ],
)
def test_every_form_of_a_prompt_has_one_bos_and_no_end_marker(prompt, adds_bos):
    expected = "<bos><turn>user\nWhy?<end><turn>assistant\n", "Yes."
    assert laid_out(tiny_tokenizer(adds_bos=adds_bos), prompt) == expected


@pytest.mark.parametrize("prompt", ["Why?", "<bos>Why?", [{"role": "user", "content": "Why?"}]])
def test_no_template_means_plain_text(prompt):
    assert laid_out(tiny_tokenizer(template=None), prompt) == ("<bos>Why?", " Yes.")


@pytest.mark.parametrize("template", [LLAMA_TEMPLATE, REFUSES_SYSTEM, DROPS_SYSTEM])
def test_a_system_message_is_never_dropped(template):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    turns = "system\nBe brief.<end><turn>user\nWhy?" if template == LLAMA_TEMPLATE else "user\nBe brief.\n\nWhy?"
    assert laid_out(tiny_tokenizer(template), messages)[0] == f"<bos><turn>{turns}<end><turn>assistant\n"
    assert messages[1]["content"] == "Why?"


@pytest.mark.parametrize("prompt", [None, 7, [], ["Why?"], [{"content": "Why?"}]])
def test_a_prompt_of_another_kind_is_refused(prompt):
    with pytest.raises(TypeError, match="text or a list of messages"):
        laid_out(tiny_tokenizer(), prompt)


@pytest.mark.hub
def test_a_real_template(smollm):
    _, tokenizer = smollm
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Why?"}], tokenize=False, add_generation_prompt=True
    )
    assert laid_out(tokenizer, "Why?") == laid_out(tokenizer, text) == (text, "Yes.")

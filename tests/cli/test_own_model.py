"""Which model a command runs, at which strengths, and what it prints."""

import dataclasses

import pytest
from transformers import AutoModelForCausalLM

import disco_kernels as dk
from tests.support import (
    LLAMA_TEMPLATE,
    assert_same,
    hooked,
    random_steering,
    tiny_model,
    tiny_tokenizer,
    tokens,
    with_lora,
)

ASK = "Hello --max-new-tokens 6 --json"
USES = [
    "generate s Hi --max-new-tokens 1",
    "evaluate test.csv s --answers 0",
    "lens Hi --steering s",
    "export s -o out",
]


@pytest.fixture
def made(run, tmp_path):
    (tmp_path / "test.csv").write_text("prompt,positive,negative\nNew,yes,no")

    def make(model="model", name="s", more=""):
        run(f"estimate pairs.csv --model {model} -o {name} {more}")
        (steering := dk.Steering.load(name).at(v=1.0)).save(name)
        return steering

    return make


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("own_tokenizer", [False, True])
def test_a_fine_tune_is_kept_through_generate_and_export(run, made, tmp_path, own_tokenizer):
    tuned = with_lora(AutoModelForCausalLM.from_pretrained("model"), "default")
    tuned.save_pretrained("lora")
    template = "tuned" * own_tokenizer + LLAMA_TEMPLATE
    if own_tokenizer:
        tiny_tokenizer(template).save_pretrained("lora")
    steering, ids = made("lora"), tokens(1, 6).cpu()
    assert run(f"generate s {ASK}") == run(f"generate s {ASK} --model lora") != run(f"generate s {ASK} --model model")
    run("export s -o out")
    with hooked(tuned, steering, v=1.0):
        assert_same(AutoModelForCausalLM.from_pretrained("out")(ids).logits, tuned(ids).logits)
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == template
    assert "itself an adapter" in run("export s -o small --adapter", status=1)


@pytest.mark.parametrize("command", USES)
@pytest.mark.parametrize("change", ["folder overwritten", "adapter in memory", "edited in memory"])
def test_another_model_is_run_only_when_named(run, made, command, change):
    model = AutoModelForCausalLM.from_pretrained("model")
    if change == "adapter in memory":
        model = with_lora(model, "default")
    else:
        model.model.layers[1].mlp.down_proj.weight.data[3, 5] += 1
    if change == "folder overwritten":
        made()
        model.save_pretrained("model")
    else:
        dk.estimate(model, tiny_tokenizer(), dk.load_pairs("pairs.csv")).at(v=1).save("s")
    assert "is not the model that the steering was made for" in run(command, status=1)
    run(f"{command} --model model")


def test_another_dtype_is_the_same_model(run, made):
    tiny_model("gemma2", tie_word_embeddings=True).save_pretrained("model")
    made(more="--dtype bfloat16")
    for command in USES:
        run(command)


def test_steerings_for_two_models_need_a_choice(run, made):
    tiny_model(rms_norm_eps=0.1).save_pretrained("other")
    tiny_tokenizer().save_pretrained("other")
    first, second = made(), made("other", "t")
    assert "rms_norm_eps differs" in run("evaluate test.csv s t", status=1)
    dataclasses.replace(second, model_identity=None).save("older")
    assert "different models" in run("evaluate test.csv s older", status=1)
    (first + second).save("sum")
    assert "pass --model" in run("generate sum Hi", status=1) and (first + first).model_name == "model"


def test_repeated_options_are_not_dropped(run, made):
    assert set(made(more="--spaces q --spaces v").vectors) == {"q", "v"}
    (row,) = run(f"generate s {ASK} --strength v=-3 --strength q=1 --strength v=3")
    alone = {
        f"v={v}, q=1.0": run(f"generate s {ASK} --strength q=1 --strength v={v}")[0]["steered"] for v in (-3.0, 3.0)
    }
    assert row == {"prompt": "Hello", **alone} and len(set(alone.values())) == 2
    for command in USES[2:]:
        assert "sets v twice" in run(f"{command} --strength v=1 --strength v=2", status=1)
    assert "one value or 3" in run("generate s Hi" + " --strength v=1" * 3 + " --strength q=1" * 2, status=1)


def test_template_arguments_are_recorded_and_can_be_replaced(run, made):
    tiny_tokenizer("{{ mood }}" + LLAMA_TEMPLATE).save_pretrained("model")
    assert made(more="--template-argument mood=glad").provenance["template_arguments"]["mood"] == "glad"
    for command in f"generate s {ASK}", "lens Hi --chat --steering s --json":
        glad, sad = (run(f"{command} --template-argument mood={mood}") for mood in ("glad", "sorrowful"))
        assert run(command) == glad != sad
    run("search pairs.csv --model model -o found --quick --max-new-tokens 1 --template-argument mood=7")
    assert dk.Steering.load("found").provenance["template_arguments"]["mood"] == 7


@pytest.mark.parametrize("code", ["\x1b[2J", "\x9b2J", "\x1b]0;title\x07"])
def test_no_text_sends_a_terminal_an_escape_code(run, made, code):
    provenance = {code: code, "search": {"method": code}}
    steering = dataclasses.replace(random_steering(tiny_model()).at(v=1), model_name=f"./{code}", provenance=provenance)
    steering.save("s")
    printed = [
        run("info s"),
        run(f"generate s {code} --model model --max-new-tokens 1"),
        run("evaluate test.csv s --model model --answers 0"),
        run("export s -o out", status=1),
        run(f"--traceback info {code}", status=1),
    ]
    assert all(code[0] not in text and ascii(code[0])[1:-1] in text for text in printed)

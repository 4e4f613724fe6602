"""``learn`` as a user calls it."""

import copy
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import disco_kernels as dk
from disco_kernels.tuning.drift import Drift
from disco_kernels.tuning.learning import objective, plan, validation
from tests.faults.processes import KILLED, command_in_a_process
from tests.support import DTYPES, assert_same, hooked, random_steering, tiny_model, tiny_tokenizer, with_lora
from tests.tuning.learning_cases import PAIRS, QUICK, TEXT, gpt2, short_texts
from tests.tuning.test_drift import true_drift

TRAIN, VALIDATION, TEST = PAIRS[:12], PAIRS[12:18], PAIRS[18:]
pytestmark = pytest.mark.filterwarnings("ignore:learning did not improve")


@pytest.fixture(autouse=True)
def _short_texts():
    with short_texts():
        yield


def learn(model=None, pairs=TRAIN, **options):
    return dk.learn(model or tiny_model(), tiny_tokenizer(), pairs, **{"validation": VALIDATION} | QUICK | options)


def margins(model, *candidates):
    return dk.Preference().margins(dk.Bench(model, tiny_tokenizer(), candidates, 1), TEST).mean(1).tolist()


def assert_equal(ours, truth):
    torch.testing.assert_close([ours.vectors, ours.masks], [truth.vectors, truth.masks], rtol=0, atol=0)
    assert ours.provenance == truth.provenance


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.filterwarnings("ignore:disco_kernels has no CPU kernels")
def test_it_promotes_and_suppresses_within_the_drift(dtype):
    model = tiny_model().to(dtype)
    steering = learn(model, max_drift=0.3, max_steps=16)
    less, usual, more = margins(model, steering.at(q=-1, v=-1), None, steering)
    assert less + 0.5 < usual < more - 0.5
    measured = Drift(model, tiny_tokenizer()).measured
    truth = true_drift(model, measured, lambda m: hooked(m, steering, **steering.strengths))
    assert 0.1 < truth <= 0.3 and steering.provenance["learning"]["drift"] == pytest.approx(truth, rel=0.05)


@pytest.mark.parametrize("make", [gpt2, lambda: tiny_model("gemma2"), lambda: with_lora(tiny_model(), "one")])
def test_every_space_on_both_routes(make):
    model = make()
    steering = learn(model, spaces=dk.SPACES, max_drift=0.05)
    assert all(steering.vectors[space].any() for space in dk.SPACES) and set(steering.strengths) == set(dk.SPACES)
    usual, more = margins(model, None, steering)
    assert more > usual + 0.1 and 0 < Drift(model, tiny_tokenizer())([steering])[0] <= 0.05


def test_the_result_is_an_ordinary_steering(tmp_path):
    model = tiny_model()
    learn(model, TRAIN + VALIDATION, validation=None, template_arguments={"today": "2001-02-03"}).save(tmp_path / "s")
    steering, estimated = dk.Steering.load(tmp_path / "s"), dk.estimate(model, tiny_tokenizer(), TRAIN + VALIDATION)
    assert (steering.geometry, steering.model_identity) == (estimated.geometry, estimated.model_identity)
    assert steering.provenance["seen"] == estimated.provenance["seen"] and steering.strengths == {"q": 1, "v": 1}
    assert steering.provenance["template_arguments"]["today"] == "2001-02-03"
    with pytest.warns(UserWarning, match="18 test pairs"):
        assert dk.evaluate(model, tiny_tokenizer(), steering, PAIRS, answered_pairs=0).pairs == len(TEST)


def test_the_model_and_the_callers_state_are_left_alone_and_have_no_effect():
    model, truth = tiny_model(attention_dropout=0.5).train(), learn()
    model.model.norm.weight.requires_grad_(False)
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    model.gradient_checkpointing_enable()
    before, random = copy.deepcopy(model), torch.get_rng_state()
    with dk.steer(model, random_steering(model), v=1.0), torch.inference_mode():
        steering = learn(model)
    assert_same(steering.vectors, truth.vectors)
    assert not any(each.requires_grad or each.is_inference() for each in steering.vectors.values())
    assert torch.equal(torch.get_rng_state(), random) and not hasattr(model.model, "disco_state")
    assert all(each.training and not each._forward_pre_hooks for each in model.modules())
    for ours, theirs in zip(model.parameters(), before.parameters(), strict=True):
        assert torch.equal(ours, theirs) and ours.requires_grad == theirs.requires_grad
        assert (ours.grad == 1).all() if ours is model.lm_head.weight else ours.grad is None


@pytest.mark.parametrize(("heads", "q", "v"), [(3, None, None), ({"q": 2, "v": 1}, 2, 1), ({"v": 1}, 8, 1)])
def test_it_keeps_to_a_number_of_heads(heads, q, v):
    model = tiny_model()
    steering = learn(model, heads=heads)
    counts = [int(steering.masks[space].sum()) for space in "qv"]
    assert sum(counts) == 3 if heads == 3 else counts == [q, v]
    assert all(torch.equal(steering.vectors[space].any(-1), steering.masks[space]) for space in "qv")
    usual, more = margins(model, None, steering)
    assert more > usual + 0.1


def test_the_head_that_matters_is_kept():
    model = tiny_model()
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[1].self_attn.o_proj.weight[:, :64] = 0
    assert learn(model, spaces="v", heads=1).masks["v"].tolist() == [[False, False], [False, True]]


def test_validation_chooses_the_round_and_ends_the_training(monkeypatch):
    monkeypatch.setattr(plan, "_STEPS_A_ROUND", 1)
    opposite = [dk.Pair(prompt, negative, positive) for prompt, positive, negative in VALIDATION]
    with pytest.warns(UserWarning, match="did not improve"):
        steering = learn(validation=opposite, max_steps=500, max_drift=1.0)
    rounds, record = steering.provenance["rounds"], steering.provenance["learning"]
    best = max(rounds, key=lambda each: each["smoothed"])
    assert record["chosen_step"] == best["step"] and record["steps"] == rounds[-1]["step"] < 50
    assert Drift(tiny_model(), tiny_tokenizer())([steering]) == pytest.approx([best["drift"]])


def test_the_seed_decides_and_progress_is_shown(capsys):
    first = learn(seed=1, progress=True)
    assert "Learning" in capsys.readouterr().err
    torch.manual_seed(5)
    assert_equal(learn(seed=1), first)
    assert not torch.equal(learn(seed=2).vectors["v"], first.vectors["v"])


def test_examples_that_are_left_out_or_used_twice_bring_a_warning():
    good, bad = ([(pair.prompt, pair[side]) for pair in TRAIN] for side in (1, 2))
    with pytest.warns(UserWarning, match="^2 examples have no answer of the other class"):
        learn(pairs=dk.Pairs.unpaired([*good, ("lone", "y")], [*bad, ("alone", "n")]))
    with pytest.warns(UserWarning, match="^3 validation pairs are also trained on"):
        learn(validation=[*VALIDATION, *TRAIN[:3]])


def test_a_model_that_cannot_carry_gradients_is_refused():
    with torch.inference_mode():
        model = tiny_model()
    with pytest.raises(ValueError, match="inference_mode"):
        learn(model)


def test_the_users_texts_and_examples_with_no_prompt():
    model, tokenizer = tiny_model(), tiny_tokenizer(None, adds_bos=False)
    pairs = dk.Pairs.unpaired(*([f"{i} {word}" for i in range(8)] for word in ("yes", "no")))
    steering = dk.learn(model, tokenizer, pairs, drift_texts=TEXT, max_drift=0.02, **QUICK)
    assert 0.01 < Drift(model, tokenizer, TEXT)([steering])[0] <= 0.02


@pytest.mark.parametrize(
    ("owner", "name", "call"), [(objective.Objective, "gradients", 10), (validation.Validation, "scores", 2)]
)
def test_an_interrupted_training_resumes_exactly(tmp_path, monkeypatch, owner, name, call):
    monkeypatch.setattr(plan, "_STEPS_A_ROUND", 6)
    options, original, calls = {"heads": 5, "max_steps": 13}, getattr(owner, name), iter(range(1, 99))

    def doomed(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return original(*arguments)

    with mock.patch.object(owner, name, doomed), pytest.raises(KeyboardInterrupt):
        learn(checkpoint=tmp_path / "c", **options)
    gradients = objective.Objective.gradients
    with mock.patch.object(objective.Objective, "gradients", autospec=True, side_effect=gradients) as steps:
        resumed = learn(checkpoint=tmp_path / "c", **options)
    assert steps.call_count == (4 if name == "gradients" else 2)
    assert_equal(resumed, learn(**options))


def test_only_the_same_trainings_checkpoint_is_resumed(tmp_path):
    path, other = tmp_path / "c", tiny_model()
    assert_equal(learn(checkpoint=path), learn(checkpoint=path))
    content = path.read_bytes()
    other.lm_head.weight.data[3, 3] += 1
    for changes, message in [
        ({"model": other}, "another model"),
        ({"pairs": TRAIN[1:], "seed": 1}, "other pairs, seed"),
        ({"max_drift": 0.1, "heads": 2, "drift_texts": TEXT}, "other drift_texts, heads, max_drift"),
    ]:
        with pytest.raises(ValueError, match=message):
            learn(checkpoint=path, **changes)
    assert path.read_bytes() == content
    with safe_open(path, "pt") as opened:
        save_file(load_file(path) | {"weights.q": torch.zeros(1)}, tmp_path / "changed", opened.metadata())
    (tmp_path / "cut").write_bytes(content[:-5])
    random_steering(other).save(tmp_path / "steering")
    for name, message in {"changed": "damaged", "cut": "cut short", "steering": "not a checkpoint"}.items():
        with pytest.raises(ValueError, match=message):
            learn(checkpoint=tmp_path / name)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        learn(checkpoint=tmp_path / "missing" / "c")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"max_drift": value}, "max_drift must be") for value in (0, -1, float("nan"), float("inf"), "1")),
        *(({"heads": value}, "heads must be") for value in (0, 1.5, True, {"q": -1})),
        ({"heads": 13}, "the model has 12"),
        ({"heads": {"k": 1}}, "spaces has only q, v"),
        ({"spaces": []}, "spaces is empty"),
        ({"spaces": ["x"]}, "unknown space"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"seed": -1}, "seed must be"),
        ({"pairs": []}, "no training pairs"),
        ({"validation": dk.Pairs.unpaired([("a", "b")], [("c", "d")])}, "needs validation prompts"),
        ({"pairs": [*TRAIN, dk.Pair("Q", "y" * 600, "n")]}, "beyond the model's context"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    model = tiny_model()
    with pytest.raises((TypeError, ValueError), match=message):
        learn(model, **options)
    assert not hasattr(model.model, "disco_state")


def test_the_command(run):
    Path("text.txt").write_text(TEXT)
    command = "learn pairs.csv --model model --max-steps 4 --drift-texts text.txt -o"
    summary = run(f"{command} out --spaces v residual --heads v=1 --max-drift 0.1 --json")
    assert {space: row["heads"] for space, row in summary["spaces"].items()} == {"v": 1, "residual": 2}
    assert 0 < summary["provenance"]["learning"]["drift"] <= 0.1 and not list(Path().glob("*.checkpoint"))
    assert "validation score" in run(f"{command} three --heads 3")
    assert sum(int(mask.sum()) for mask in dk.Steering.load("three").masks.values()) == 3
    assert "--force" in run(f"{command} out", 1) and "not both" in run(f"{command} new --heads 3 v=1", 1)


def test_the_command_resumes_after_a_kill(run):
    command, kill = "learn pairs.csv --model model --max-steps 38 -o", ("torch.optim.Adam.step", 38, signal.SIGKILL)
    with short_texts(False):  # as in the other process
        assert command_in_a_process(f"{command} new", kill)[0] == KILLED
        assert Path("new.checkpoint").exists() and not Path("new").exists()
        with mock.patch.object(plan.Plan, "batch", autospec=True, side_effect=plan.Plan.batch) as batches:
            run(f"{command} new")
    assert [call.args[1] for call in batches.call_args_list] == [36, 37]
    assert dk.Steering.load("new").provenance["learning"]["steps"] == 38 and not Path("new.checkpoint").exists()

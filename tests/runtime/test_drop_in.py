"""``model.generate`` inside a block, against the same call on the unpatched model with hooks."""

import contextlib
import copy
import functools
import logging
import threading
import warnings
import weakref

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model

import disco_kernels as dk
from disco_kernels.models.decoder import CACHE_ARGUMENT
from disco_kernels.runtime import admission, scheduler, transcript
from disco_kernels.runtime.packed_decoder import PackedDecoder
from tests.runtime.test_generate import EOS, PAGE_BYTES, Recorder
from tests.support import (
    ALL_FAMILIES,
    DEVICE,
    FAMILIES,
    assert_same,
    hooked,
    padded,
    random_steering,
    tiny_model,
    tiny_tokenizer,
    tokens,
)

STRENGTHS = {"q": 1.0, "v": 0.5}
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@pytest.fixture
def runs(monkeypatch):
    """An entry for each call that took our loop."""
    seen, run = [], scheduler.Scheduler.run
    monkeypatch.setattr(scheduler.Scheduler, "run", lambda *arguments: seen.append(1) or run(*arguments))
    return seen


@pytest.fixture
def both(runs):
    """What ``call`` gives in a block and with hooks. Both must leave the random generator in the same state."""

    def run(model, call, accelerated=True, steered=None, **strengths):
        steered, strengths = model if steered is None else steered, strengths or STRENGTHS
        steering, found = random_steering(model), []
        runs.clear()
        for block in dk.steer(steered, steering, **strengths), hooked(model, steering, **strengths):
            with block:
                torch.manual_seed(5)
                found.append((call(), torch.rand(1, device=DEVICE)))
        assert bool(runs) == accelerated
        assert found[0][1] == found[1][1]
        return found[0][0], found[1][0]

    return run


class Bias:
    """A processor with a state, which works in place and keeps what it was given."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores):
        self.seen.append((input_ids, scores.clone()))
        scores[:, 20 + len(self.seen)] += 1.0
        return scores


class StopAt:
    """Says only once that a row has finished."""

    def __init__(self, steps):
        self.steps, self.seen = torch.tensor(steps, device=DEVICE), []

    def __call__(self, input_ids, scores, **kwargs):
        self.seen.append((input_ids, scores))
        return self.steps.repeat_interleave(len(input_ids) // len(self.steps)) == len(self.seen)


@pytest.mark.parametrize("family", FAMILIES)
@given(
    rows=st.lists(st.tuples(st.sampled_from([1, 3, 9, 62]), st.integers(1, 12)), min_size=1, max_size=4),
    eos=st.sampled_from([None, EOS]),
    sampling=st.sampled_from([{}, {"do_sample": True, "top_k": 20}, {"do_sample": True, "num_return_sequences": 2}]),
    others=st.sampled_from([{}, {"repetition_penalty": 1.5, "min_new_tokens": 3}, EVERYTHING]),
    processes=st.booleans(),
    stops=st.booleans(),
)
def test_the_callers_code_sees_what_it_would(both, family, rows, eos, sampling, others, processes, stops):
    model, (lengths, ends) = tiny_model(family), zip(*rows, strict=True)

    def call():
        bias, stop, streamer = Bias(), StopAt(ends), Recorder()
        callbacks = {"logits_processor": [bias] * processes, "stopping_criteria": [stop] * stops, "streamer": streamer}
        out = model.generate(**padded(lengths), max_new_tokens=10, eos_token_id=eos, **sampling, **others, **callbacks)
        kept = (out.sequences, out.scores, out.logits) if others is EVERYTHING else out
        return streamer.seen, (kept, bias.seen, stop.seen)

    ours, truth = both(model, call, v=[row / 2 - 1 for row in range(len(rows))])
    assert ours[0] == truth[0]
    assert_same(ours[1], truth[1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_p": 0.9},
        {"stop_strings": ["a", "b", "c", "d", "e", "f", "g", "h"], "tokenizer": tiny_tokenizer()},
        {"max_time": 1e-9},
        {"no_repeat_ngram_size": 1},
        {"bad_words_ids": [[token] for token in range(20, 60)]},
        {"sequence_bias": [[[7], 3.0], [[7, 8], 9.0]]},
        {"prefix_allowed_tokens_fn": lambda row, ids: [4 + row, 10 + len(ids)]},
        {"forced_eos_token_id": 2, "begin_suppress_tokens": list(range(50)), "eos_token_id": None},
        {"guidance_scale": 2.0, "negative_prompt_ids": tokens(2, 2)},
        {"watermarking_config": hf.WatermarkingConfig(bias=5.0)},
        {"stopping_criteria": [hf.MaxLengthCriteria(9)]},
        {"min_new_tokens": 4, "eos_token_id": [*EOS, 1000]},
        {"use_cache": False},
    ],
    ids=lambda options: "+".join(options),
)
def test_settings(both, options):
    model, options = tiny_model(), {"max_new_tokens": 12, "eos_token_id": EOS} | options
    assert torch.equal(*both(model, lambda: model.generate(**padded([7, 3]), **options)))


def test_finished_rows_are_not_run_if_only_criteria_watch(both, monkeypatch):
    model, sizes, logits = tiny_model(), [], PackedDecoder.logits
    monkeypatch.setattr(PackedDecoder, "logits", lambda self, x: sizes.append(len(x)) or logits(self, x))
    options = {"max_new_tokens": 9, "eos_token_id": 1000, "do_sample": True}
    assert torch.equal(
        *both(model, lambda: model.generate(tokens(2, 3), stopping_criteria=[StopAt([2, 4])], **options))
    )
    assert sizes == [2, 2, 1, 1]


@pytest.mark.parametrize("family", ALL_FAMILIES)
@pytest.mark.parametrize(("lengths", "new"), [([62, 2, 9], 8), ([2, 1], 1)])
def test_the_returned_cache_and_scores_are_transformers_own(both, family, lengths, new):
    model, inputs = tiny_model(family), padded(lengths)

    def call():
        first = model.generate(**inputs, max_new_tokens=new, eos_token_id=EOS, **EVERYTHING)
        cache, ids = first[CACHE_ARGUMENT], torch.cat([first.sequences, tokens(len(lengths), 3)], dim=1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, ids.shape[1] - max(lengths)), value=1)
        real = mask[:, None, : cache.get_seq_length(), None]
        held = [x * real[:, :, -x.shape[2] :] for layer in cache.layers for x in (layer.keys, layer.values)]
        kinds = type(first), list(first), [(type(layer), layer.get_seq_length()) for layer in cache.layers]
        second = model.generate(ids, attention_mask=mask, max_new_tokens=3, **EVERYTHING, **{CACHE_ARGUMENT: cache})
        transitions = model.compute_transition_scores(first.sequences, first.scores, normalize_logits=True)
        return kinds, (held, transitions, second.sequences, second.logits)

    ours, truth = both(model, call)
    assert ours[0] == truth[0]
    assert_same(ours[1], truth[1])


def test_the_returned_cache_continues_only_under_its_own_steering(runs):
    model = tiny_model()
    steering, more = random_steering(model), tokens(1, 1)
    with dk.steer(model, steering, v=1.0):
        out = model.generate(tokens(1, 4), max_new_tokens=3, return_dict_in_generate=True)
    with dk.steer(model, steering, v=2.0), pytest.raises(ValueError, match="another steering"):
        model(more, **{CACHE_ARGUMENT: out[CACHE_ARGUMENT]})
    with dk.steer(model, steering, v=1.0):
        logits = model(more, **{CACHE_ARGUMENT: out[CACHE_ARGUMENT]}).logits
    with hooked(model, steering, v=1.0):
        assert_same(logits, model(torch.cat([out.sequences[:, :-1], more], dim=1)).logits[:, -1:])
    assert runs and out.scores is None


def test_a_layers_pages_are_released_before_the_next_is_copied(monkeypatch):
    model, pages, alive = tiny_model("mistral", num_hidden_layers=3), [], []
    new_cache, update = PackedDecoder.new_cache, hf.DynamicCache.update

    def watched(self, *size):
        cache = new_cache(self, *size)
        pages[:] = [weakref.ref(keys.untyped_storage()) for keys, _ in cache]
        return cache

    def counting(*arguments):
        alive.append(sum(storage() is not None for storage in pages))
        return update(*arguments)

    monkeypatch.setattr(PackedDecoder, "new_cache", watched)
    monkeypatch.setattr(hf.DynamicCache, "update", counting)
    out = dk.generate(model, tokens(2, 20), max_new_tokens=2, return_dict_in_generate=True)
    assert alive == [2, 1, 0]
    assert all(layer.keys.untyped_storage().nbytes() == layer.keys.nbytes for layer in out[CACHE_ARGUMENT].layers)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam_search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted_decoding"),
        ({"return_dict_in_generate": True, "output_attentions": True}, "attentions"),
        ({"return_dict_in_generate": True, "cache_implementation": "static", "disable_compile": True}, "StaticCache"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1]], device=DEVICE)}, "padding"),
        ({"position_ids": torch.arange(5, 9, device=DEVICE)[None]}, "position_ids"),
        ({"use_cache": False}, "no cache"),
        ({"max_new_tokens": 600, "eos_token_id": EOS}, "context"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_call_that_is_passed_on_does_nothing_twice(both, caplog, monkeypatch, options, reason):
    caplog.set_level(logging.INFO, "disco_kernels")
    model, logged = tiny_model(), []
    monkeypatch.setattr(hf.generation.utils.logger, "warning", logged.append)

    def call():
        bias, streamer = Bias(), Recorder()
        settings = {"max_new_tokens": 3, "max_length": 9, "min_length": 700, "logits_processor": [bias]}
        settings |= {"streamer": None if "num_beams" in options else streamer, "stop_strings": ["zz"]} | options
        settings["stopping_criteria"] = [StopAt([3])] if reason == "context" else []
        logged.clear()
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            out = model.generate(tokens(1, 4), tokenizer=tiny_tokenizer(), **settings)
        assert warned and logged
        sequences = getattr(out, "sequences", out).tolist()
        return sequences, streamer.seen, len(bias.seen), [str(each.message) for each in warned], len(logged)

    ours, truth = both(model, call, accelerated=False)
    assert ours == truth
    assert [reason in r.message for r in caplog.records if r.name.startswith("disco_kernels")] == [True]


def test_a_model_that_drafts_for_another(both):
    model, large = tiny_model(), tiny_model(num_hidden_layers=3)
    assert torch.equal(
        *both(model, lambda: large.generate(tokens(1, 4), assistant_model=model, max_new_tokens=6), False)
    )


@pytest.mark.parametrize(
    ("options", "accelerated"),
    [({}, True), ({"do_sample": True}, False), ({"streamer": Recorder()}, False), ({"max_time": 100.0}, False)],
    ids=["greedy", "sampled", "streamed", "criterion"],
)
@pytest.mark.parametrize("scarce", ["memory", "lanes"])
def test_rows_wait_their_turn_only_where_that_cannot_show(both, monkeypatch, options, accelerated, scarce):
    room = (12, 4 * PAGE_BYTES) if scarce == "memory" else (3, 100 * PAGE_BYTES)
    monkeypatch.setattr(admission, "_room", lambda decoder, request: room)
    model = tiny_model()
    assert torch.equal(*both(model, lambda: model.generate(tokens(12, 3), max_new_tokens=4, **options), accelerated))


def test_it_can_be_turned_off_for_each_block(runs, capsys):
    model = tiny_model()
    steering, counts = random_steering(model), []

    def count(generate):
        generate(tokens(1, 3), max_new_tokens=2)
        counts.append(len(runs))

    with dk.steer(model, steering, v=1.0, accelerate=False):
        count(model.generate)
        with dk.steer(model, steering, v=1.0):
            count(kept := model.generate)
            count(copy.deepcopy(model).generate)
        count(model.generate)
        count(functools.partial(dk.generate, model, progress=False))
    count(kept)
    assert counts == [0, 1, 1, 1, 2, 2] and "generate" not in vars(model) and not capsys.readouterr().err


@pytest.mark.parametrize("name", ["generate", "_sample", "prepare_inputs_for_generation"])
@pytest.mark.parametrize("place", ["instance", "class", "mixin"])
@pytest.mark.parametrize("through", ["model", "dk"])
def test_a_replaced_method_runs_as_often_as_it_did(both, monkeypatch, name, place, through):
    model, calls = tiny_model(), []
    owner = {"instance": model, "class": type(model), "mixin": hf.GenerationMixin}[place]
    original = getattr(owner, name)
    replacement = functools.wraps(original)(lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    monkeypatch.setattr(owner, name, replacement)

    def call():
        calls.clear()
        ours = through == "dk" and hasattr(model.model, "disco_state")
        generate = functools.partial(dk.generate, model) if ours else model.generate
        return generate(tokens(2, 3), max_new_tokens=3).tolist(), len(calls)

    ours, truth = both(model, call, accelerated=False)
    assert ours == truth and vars(owner)[name] is replacement


def test_a_method_that_was_put_back_is_no_obstacle(both):
    model = tiny_model()
    model.generate, model.prepare_inputs_for_generation = model.generate, model.prepare_inputs_for_generation
    assert torch.equal(*both(model, lambda: model.generate(tokens(2, 3), max_new_tokens=3)))


@pytest.mark.parametrize(
    ("kind", "accelerated"),
    [
        ("lora", True),
        ("compiled", True),
        ("adapter_names", False),
        ("alora", False),
        ("ia3", False),
        ("prompt", False),
        ("prompt, steered inside", False),
        ("training", False),
    ],
)
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_wrapped_models(both, kind, accelerated):
    base, options = tiny_model(), {"adapter_names": ["default", "__base__"]} if kind == "adapter_names" else {}
    lora = {"target_modules": ["o_proj"], "init_lora_weights": False, "lora_dropout": 0.5, "task_type": "CAUSAL_LM"}
    if kind.startswith("prompt"):
        config = PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    elif kind == "ia3":
        config = IA3Config(init_ia3_weights=False, task_type="CAUSAL_LM")
    else:
        config = LoraConfig(**lora, alora_invocation_tokens=tokens(2, 5)[0, 2:4].tolist() if kind == "alora" else None)
    model = torch.compile(base) if kind == "compiled" else get_peft_model(base, config).train(kind == "training")
    options |= {"input_ids": tokens(2, 5), "max_new_tokens": 5}
    assert torch.equal(
        *both(model, lambda: model.generate(**options), accelerated, steered=base if "inside" in kind else model)
    )


def test_an_adapters_own_generation_config_is_obeyed():
    model = get_peft_model(tiny_model(), LoraConfig(task_type="CAUSAL_LM")).eval()
    model.generation_config = hf.GenerationConfig(max_new_tokens=2)
    assert dk.generate(model, tokens(1, 3)).shape == (1, 5)


def test_a_processor_may_set_strengths_and_generate(runs):
    model, found = tiny_model(), []
    for accelerate in True, False:
        with dk.steer(model, random_steering(model), v=1.0, accelerate=accelerate) as live:

            def control(input_ids, scores, live=live):
                ahead = model.generate(input_ids, max_new_tokens=2)
                live.set(v=(ahead[:, -1] % 5 - 2).tolist())  # one for each returned sequence
                return scores

            torch.manual_seed(0)
            options = {"do_sample": True, "num_return_sequences": 3, "logits_processor": [control]}
            found.append(model.generate(tokens(1, 4), max_new_tokens=5, **options, **EVERYTHING).logits)
    assert_same(*found)
    assert len(runs) == 6


def test_a_hook_that_is_added_midway_is_never_passed_over(runs):
    model, options = tiny_model(), {"max_new_tokens": 6, "do_sample": False}

    def generate():
        def on_put(count):
            if count == 3:
                hooks.enter_context(model.lm_head.register_forward_hook(lambda module, inputs, output: -output))

        with contextlib.ExitStack() as hooks:
            return model.generate(tokens(1, 5), streamer=Recorder(on_put), **options)

    with hooked(model, steering := random_steering(model), v=1):
        truth = generate()
    with dk.steer(model, steering, v=1), pytest.raises(RuntimeError, match=r"'lm_head' has hooks.*accelerate=False"):
        generate()
    with dk.steer(model, steering, v=1, accelerate=False):
        assert torch.equal(generate(), truth)


def test_a_lens_in_another_thread_costs_no_fast_path(runs):
    model, inside, done = tiny_model(), threading.Event(), threading.Event()
    waiting = Recorder(lambda count: inside.set() or done.wait(60))
    options = {"max_new_tokens": 4, "do_sample": False}
    truth = model.generate(tokens(1, 5), **options)
    reader = threading.Thread(target=lambda: dk.NormedLens(model).generate(tokens(1, 5), streamer=waiting, **options))
    reader.start()
    try:
        assert inside.wait(60) and torch.equal(dk.generate(model, tokens(1, 5), **options), truth) and runs
    finally:
        done.set()
        reader.join()


def test_a_streamer_in_a_thread(both):
    model = tiny_model()

    def call():
        streamer = hf.TextIteratorStreamer(tiny_tokenizer(), timeout=60)
        arguments = {"input_ids": tokens(1, 4), "max_new_tokens": 20, "streamer": streamer}
        thread = threading.Thread(target=model.generate, kwargs=arguments)
        thread.start()
        pieces = list(streamer)
        thread.join()
        return pieces

    ours, truth = both(model, call)
    assert ours == truth


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": False, "batch_size": 2}, {"stop_strings": list("abcdefgh"), "tokenizer": tiny_tokenizer()}],
    ids=["defaults", "batched", "stop strings"],
)
def test_a_pipeline(both, options):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    tokenizer.padding_side = "left"
    pipeline = hf.pipeline("text-generation", model, tokenizer=tokenizer, device=DEVICE)
    chats = [[{"role": "user", "content": text}] for text in ("Hello there", "Hi")]
    ours, truth = both(model, lambda: [pipeline(x, max_new_tokens=12, **options) for x in (["Why?", "So"], chats)])
    assert ours == truth


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.8}], ids=["greedy", "sampled"])
def test_lm_evaluation_harness(both, runs, sampling):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = tiny_model(eos_token_id=EOS[:3])
    harness, settings = (
        HFLM(model, tokenizer=tiny_tokenizer(), batch_size=3),
        {"until": list("abc"), "max_gen_toks": 20},
    )
    prompts = ["Why is that?", "So", "Tell me", "What now"]
    requests = [Instance("generate_until", {}, (prompt, settings | sampling), 0) for prompt in prompts]
    ours, truth = both(model, lambda: harness.generate_until(requests, disable_tqdm=True))
    assert ours == truth and any(ours) and len(runs) == 2


@given(st.lists(st.sampled_from([0.0, -0.0, 1.0, torch.inf, -torch.inf, torch.nan]), min_size=1, max_size=200))
def test_ties_and_nans_are_chosen_as_pytorch_does(values):
    scores = torch.tensor([values, values[::-1]])
    assert torch.equal(transcript.argmax(scores), scores.argmax(-1))

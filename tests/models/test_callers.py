"""A block belongs to the thread, task or generator that opens it."""

import asyncio
import contextlib
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model

import disco_kernels as dk
from disco_kernels.models.patching import in_eval_mode
from tests.support import assert_same, hooked, random_steering, tiny_model, tiny_tokenizer, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
WAIT = 60
IDS = tokens(1, 5)
OPTIONS = {"input_ids": IDS, "max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def model():
    """It must be left as it was found, and so must its class."""
    model = tiny_model()
    kinds = [type(module) for module in model.modules()]
    yield model
    assert [type(module) for module in model.modules()] == kinds and not hasattr(model.model, "disco_state")
    assert "generate" not in vars(type(model)) and "generate" not in vars(model)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool


@torch.no_grad()
def forward(model):
    return model(IDS).logits


def generated(model):
    return model.generate(**OPTIONS).logits


def truth(seed, call=forward):
    twin = tiny_model()
    with contextlib.nullcontext() if seed is None else hooked(twin, random_steering(twin, seed), q=1.0, v=1.0):
        return call(twin)


def block(model, seed, **options):
    return dk.steer(model, random_steering(model, seed), q=1.0, v=1.0, **options)


@contextlib.contextmanager
def elsewhere(context):
    """Holds it open in another thread."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(context.__enter__).result()
        try:
            yield
        finally:
            pool.submit(context.__exit__, None, None, None).result()


class Pause:
    """A hook or logits processor that stops the first other thread to call it, until ``resumed`` is set."""

    def __init__(self):
        self.reached, self.resumed, self.maker = threading.Event(), threading.Event(), threading.get_ident()

    def hook(self, *_):
        if threading.get_ident() != self.maker and not self.reached.is_set():
            self.reached.set()
            assert self.resumed.wait(WAIT)

    def __call__(self, input_ids, scores):
        self.hook()
        return scores


@pytest.mark.parametrize("way", ["forward", "accelerated", "plain", "dk", "scoring"])
def test_twenty_threads_with_twenty_steerings(model, way):
    ours, theirs = {
        "forward": (forward, forward),
        "dk": (lambda model: dk.generate(model, **OPTIONS).logits, generated),
        "scoring": (
            lambda model: dk.answer_log_probabilities(model, IDS.tolist(), [1])[0],
            lambda model: forward(model)[0].log_softmax(-1)[range(4), IDS[0, 1:]].cpu(),
        ),
    }.get(way, (generated, generated))

    def work(seed, together):
        with block(model, seed, accelerate=way != "plain"):
            together.wait(WAIT)
            return ours(model)

    solo = [work(seed, threading.Barrier(1)) for seed in range(20)]
    assert_same(solo, [truth(seed, theirs) for seed in range(20)])
    with ThreadPoolExecutor(20) as pool:
        found = list(pool.map(work, range(20), [threading.Barrier(20)] * 20))
    torch.testing.assert_close(found, solo, rtol=0, atol=0)


def test_tasks_take_turns_inside_their_blocks(model):
    async def child():
        return forward(model)

    async def request(seed, together):
        with block(model, seed):
            await together.wait()
            found = forward(model), await asyncio.create_task(child()), await asyncio.to_thread(forward, model)
            await together.wait()
        return found

    async def serve(together):
        return await asyncio.gather(*(request(seed, together) for seed in range(4)))

    assert_same(asyncio.run(serve(asyncio.Barrier(4))), [(truth(seed),) * 3 for seed in range(4)])


def test_a_thread_with_no_block_follows_the_only_one(model, pool):
    with block(model, 1):
        assert_same(pool.submit(forward, model).result(), truth(1))
        assert_same(pool.submit(lambda: model.model.forward(IDS)[0]).result(), model.model(IDS)[0])
        with block(model, 2):
            assert_same(pool.submit(generated, model).result(), truth(2, generated))
        with elsewhere(block(model, 3)):
            for call in forward, generated, lambda model: dk.answer_log_probabilities(model, [[2, 3]], [1]):
                with pytest.raises(RuntimeError, match="several threads or tasks"):
                    pool.submit(call, model).result()
            assert_same(forward(model), truth(1))


@pytest.mark.parametrize("accelerate", [False, True])
@pytest.mark.parametrize("adapter", [False, True])
def test_a_generate_that_starts_late_has_its_block_and_the_worker_keeps_nothing(pool, accelerate, adapter):
    model, gate = tiny_model(), threading.Event()
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")).eval() if adapter else model
    pool.submit(gate.wait, WAIT)
    futures = []
    for seed in range(2):
        with block(model, seed, accelerate=accelerate):
            futures.append(pool.submit(kept := model.generate, **OPTIONS))
    with block(model, 2):
        gate.set()
        assert_same([future.result().logits for future in futures], [truth(seed, generated) for seed in range(2)])
    assert_same([pool.submit(generated, model).result(), kept(**OPTIONS).logits], [truth(None, generated)] * 2)


def test_a_worker_may_hand_generate_to_its_own_pool(model, pool):
    def request():
        with block(model, 1):
            return pool.submit(model.generate, **OPTIONS)

    assert_same(pool.submit(request).result().result().logits, truth(1, generated))


def test_a_block_around_the_call_comes_before_an_older_one_that_generate_was_taken_in(model, pool):
    def work(generate):
        with block(model, 2):
            return generate(**OPTIONS).logits

    with block(model, 1):
        assert_same(pool.submit(work, model.generate).result(), truth(2, generated))


def test_other_models_of_the_class_keep_their_own_generate(model):
    other = tiny_model()
    before = other.generate, type(other).generate
    with block(model, 1):
        assert (other.generate, type(other).generate) == before
        other.generate = len
        assert other.generate is len
        del other.generate
        assert other.generate == before[0]


@pytest.mark.parametrize("accelerate", [False, True])
@pytest.mark.parametrize("handed", [False, True])
def test_a_generation_keeps_its_block_whatever_happens_meanwhile(model, pool, accelerate, handed):
    pause = Pause()
    with block(model, 1, accelerate=accelerate):
        generate = model.generate if handed else lambda **options: model.generate(**options)
        future = pool.submit(generate, **OPTIONS, logits_processor=[pause])
        assert pause.reached.wait(WAIT)
    assert_same(forward(model), truth(None))
    dk.unpatch(model)
    with block(model, 2):
        pause.resumed.set()
        assert_same(future.result().logits, truth(1, generated))


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("job", ["estimate", "judge", "evaluate", "compare"])
def test_the_librarys_own_calls_are_not_felt_by_other_threads(model, pool, job, seed):
    tokenizer, pairs, steering = tiny_tokenizer(), [dk.Pair("Q", "Yes", "No")], random_steering(model, 5).at(v=2.0)
    run = {
        "estimate": lambda: dk.estimate(model, tokenizer, pairs),
        "judge": lambda: dk.LocalJudge(model, tokenizer, max_tokens=2).complete(["Hi"]),
        "evaluate": lambda: dk.evaluate(model, tokenizer, steering, pairs, max_new_tokens=2),
        "compare": lambda: dk.LogitLens(model).compare(IDS, steering),
    }[job]
    seen, own = [], threading.get_ident()

    def look(*_):
        if threading.get_ident() == own:
            seen.append(pool.submit(forward, model).result())

    with contextlib.nullcontext() if seed is None else block(model, seed), model.model.norm.register_forward_hook(look):
        run()
    assert seen
    assert_same(seen, [truth(seed)] * len(seen))


@pytest.mark.parametrize("where", ["layers.0.input_layernorm", "layers.0.self_attn.o_proj", "layers.0.mlp"])
@pytest.mark.parametrize("change", ["begins", "ends", "unpatch"])
def test_a_pass_under_way_keeps_what_it_began_with(model, pool, where, change):
    pause = Pause()
    model.model.get_submodule(where).register_forward_hook(pause.hook)
    with contextlib.ExitStack() as stack:
        if change != "begins":
            stack.enter_context(block(model, 1)) if change == "ends" else dk.patch(model)
        future = pool.submit(forward, model)
        assert pause.reached.wait(WAIT)
        stack.enter_context(block(model, 1)) if change == "begins" else (stack.close(), dk.unpatch(model))
        pause.resumed.set()
        assert_same(future.result(), truth(1 if change == "ends" else None))


def test_patching_over_and_over_under_a_running_thread(model, pool):
    interval, expected = sys.getswitchinterval(), truth(None)
    sys.setswitchinterval(1e-5)
    try:
        future = pool.submit(lambda: [forward(model) for _ in range(150)])
        while not future.done():
            dk.unpatch(dk.patch(model))
    finally:
        sys.setswitchinterval(interval)
    assert_same(future.result(), [expected] * 150)


def test_a_cache_is_not_another_threads_to_continue(model):
    with elsewhere(block(model, 1)):
        cache = model(IDS).past_key_values
        with block(model, 2), pytest.raises(ValueError, match="KV cache"):
            model(IDS, past_key_values=cache)


def test_generators_take_their_blocks_along(model, pool):
    def stream(seed):
        with block(model, seed):
            while True:
                with block(model, 9):
                    inner = forward(model)
                yield forward(model), inner

    first, second = stream(1), stream(2)
    with block(model, 3):
        found = [next(first), pool.submit(next, second).result(), pool.submit(next, first).result(), next(second)]
        assert_same(found, [(truth(seed), truth(9)) for seed in (1, 2, 1, 2)])
        assert_same(forward(model), truth(3))
        with pytest.raises(RuntimeError, match="several threads or tasks"):
            pool.submit(forward, model).result()
    pool.submit(first.close).result()
    assert_same(next(second)[0], truth(2))
    del second  # abandoned, as when a client goes away


def test_a_context_manager_around_a_block_is_no_generator(model):
    @contextlib.contextmanager
    def persona(seed):
        with block(model, seed):
            yield

    with block(model, 1), elsewhere(persona(2)), persona(3):
        assert_same(forward(model), truth(3))


def test_training_resumes_when_the_last_overlapping_call_ends(model):
    model.train().model.norm.eval()
    with contextlib.ExitStack() as first:
        first.enter_context(in_eval_mode(model))
        with elsewhere(in_eval_mode(model)):
            first.close()
            assert not any(module.training for module in model.modules())
    assert [module for module in model.modules() if not module.training] == [model.model.norm]


def test_nothing_keeps_the_model_after_its_blocks(pool):
    model = tiny_model()
    with block(model, 1):
        pool.submit(model.generate, **OPTIONS).result()
    reference = weakref.ref(model)
    del model
    pool.submit(gc.collect).result()
    assert reference() is None

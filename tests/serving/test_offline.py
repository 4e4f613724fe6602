"""The plugin in vLLM's ``LLM``, against ``dk.steer`` in float32."""

import shutil

import pytest
import torch

import disco_kernels as dk
from tests.serving.support import (
    OVERLAY,
    SMALL,
    engines,
    save_model,
    save_steerings,
    small_model,
    steerings_for,
    text_of,
    true_logprobs,
)
from tests.support import VOCABULARY, assert_as_accurate, random_steering, tiny_tokenizer, tokens, with_lora

pytestmark = pytest.mark.serving

STEERINGS = steerings_for(small_model())
BATCH = [{"warm": 1}, {"brief": 1}, {"deep": 1}, {"warm": 0.5, "brief": -1.5, "deep": 2}, {}]
PROMPT = tokens(70).tolist()  # two whole blocks of the cache, and a part


class Engine:
    def __init__(self, call, root):
        self.call, self.root, self.steerings = call, root, STEERINGS

    def start(self, family="llama", sizes=None, steerings=STEERINGS, **options):
        shutil.rmtree(self.root / "steerings", ignore_errors=True)
        save_steerings(self.root / "steerings", steerings)
        self.model, self.steerings = save_model(self.root / family, family, **sizes or {}), steerings
        self.call("start", model=self.root / family, **SMALL | options)

    def check(self, batch=BATCH, prompts=None, adapter=None, **options):
        """Runs one batch and compares every token's log-probabilities. Returns each request's cached tokens."""
        prompts, sampling = prompts or [PROMPT] * len(batch), {"max_tokens": 6, "temperature": 0} | options
        requests = [
            {"prompt": prompt, "logprobs": VOCABULARY, "extra_args": {"steering": text_of(w)} if w else None} | sampling
            for prompt, w in zip(prompts, batch, strict=True)
        ]
        self.rows = self.call("generate", requests=requests, adapter=adapter)
        for weights, prompt, row in zip(batch, prompts, self.rows, strict=True):
            for answer, logprobs in zip(row["tokens"], row["logprobs"], strict=True):
                truth = true_logprobs(self.model, self.steerings, weights, prompt, answer)
                torch.testing.assert_close(torch.tensor(logprobs), truth, atol=1e-3, rtol=0)
                unsteered = true_logprobs(self.model, self.steerings, {}, prompt, answer)
                assert (truth - unsteered).abs().max() > 0.02 or not any(weights.values())
        return [row["cached"] for row in self.rows]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    root = tmp_path_factory.mktemp("offline")
    with engines({"DISCO_STEERINGS": str(root / "steerings"), "VLLM_CACHE_ROOT": str(root / "cache")}) as call:
        yield Engine(call, root)


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma3_text"]
)
def test_a_batch_of_settings_on_one_prompt(engine, family):
    engine.start(family)
    assert engine.check() == [0] * 5
    assert engine.check(BATCH[::-1]) == [64] * 5


def test_transformers_own_layers(engine):
    engine.start("gemma2", model_impl="transformers")
    engine.check()


def test_only_requests_with_equal_steering_and_salt_share_the_cache(engine):
    engine.start()
    steps = [
        ({}, None, 0), ({"warm": 1, "brief": 2}, None, 0), ({"brief": 2.0, "deep": 0, "warm": 1}, None, 64),
        ({"warm": 0}, None, 64), ({"warm": 1, "brief": 2.001}, None, 0), ({"warm": 1, "brief": 2}, "mine", 0),
        ({"warm": 1, "brief": 2}, "mine", 64), ({"warm": 1, "brief": 2}, "yours", 0), ({}, "mine", 0), ({}, "mine", 64),
    ]  # fmt: skip
    assert [engine.check([weights], salt=salt)[0] for weights, salt, _ in steps] == [each for *_, each in steps]


def test_chunked_prefill_preemption_and_several_answers(engine):
    engine.start(max_num_batched_tokens=24, max_num_seqs=4, num_gpu_blocks_override=9, max_model_len=128)
    batch = [{"warm": 1 + index / 8, "brief": index % 2} if index % 5 else {} for index in range(12)]
    engine.check(batch, [tokens(20 + 4 * index, seed=index).tolist() for index in range(12)], max_tokens=50)
    assert engine.call("count", name="vllm:num_preemptions") > 0
    engine.check(n=3, temperature=2.0)
    assert engine.call("requests_remembered")[0] <= 4  # the last step's, whose end a worker learns in the next
    assert all(len({*map(tuple, row["tokens"])}) == 3 for row in engine.rows)


@pytest.mark.parametrize(
    ("family", "sizes", "option"),
    [
        ("llama", {}, "tensor_parallel_size"),
        ("gemma2", {}, "tensor_parallel_size"),
        ("llama", {"num_key_value_heads": 1}, "tensor_parallel_size"),
        ("llama", {}, "pipeline_parallel_size"),
    ],
)
def test_two_ranks(engine, family, sizes, option):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    if option == "pipeline_parallel_size" and not (OVERLAY or torch.cuda.is_available()):
        pytest.skip("the CPU build's own scheduler fails on a pipeline")
    engine.start(family, sizes, steerings_for(small_model(**sizes)), **{option: 2})
    assert engine.check() == [0] * 5 and engine.check() == [64] * 5


@pytest.mark.parametrize(("family", "piecewise"), [("llama", True), ("gemma2", False)])
def test_compiled(engine, family, piecewise):
    before = engine.call("pieces_compiled")
    engine.start(family, enforce_eager=False, piecewise=piecewise)
    assert engine.call("pieces_compiled") > before or not piecewise
    engine.check([{}], [PROMPT[:9]])
    assert engine.check() == [0] * 5 and engine.check() == [64] * 5
    engine.check([{}], [PROMPT[:9]])


def test_with_vllms_default_dtype_and_compiler(engine):
    engine.start(dtype="bfloat16", enforce_eager=False)
    requests = [
        {"prompt": PROMPT, "max_tokens": 1, "logprobs": VOCABULARY, "extra_args": {"steering": text_of(w)}}
        for w in BATCH
    ]
    ours = torch.tensor([row["logprobs"][0] for row in engine.call("generate", requests=requests)])
    truth, plain = (
        torch.stack([true_logprobs(model, STEERINGS, weights, PROMPT, [0]) for weights in BATCH])
        for model in (engine.model, small_model().bfloat16())
    )
    assert_as_accurate(ours, plain, truth)


def test_a_stored_compiled_model_serves_only_the_same_spaces_and_layers(engine):
    for seed, space in (0, "v"), (1, "v"), (0, "residual"):
        steering = random_steering(small_model(), seed, [space])
        engine.start(steerings={"one": dk.Steering(steering.vectors).at(**{space: 0.5})}, enforce_eager=False)
        engine.check([{"one": 1}, {}])


def test_a_bad_request_leaves_the_engine_running(engine):
    engine.start()
    for steering, message in ("cold", "no steering called 'cold'"), ("warm=nan", "weight of 'warm' must be a number"):
        with pytest.raises(RuntimeError, match=f"VLLMValidationError: .*{message}"):
            engine.call("generate", requests=[{"prompt": PROMPT, "extra_args": {"steering": steering}}])
    engine.call("admit_piece", steering=None)
    with pytest.raises(RuntimeError, match="arrives in pieces"):
        engine.call("admit_piece", steering="warm")
    engine.check()


def test_what_cannot_be_steered_rightly_is_refused_at_start_up(engine):
    pairs, other = [dk.Pair("Q", "yes", "no")], small_model()
    other.model.norm.weight.data.mul_(2)
    unrelated = dk.estimate(other, tiny_tokenizer(), pairs).at(v=1)
    wide = random_steering(small_model(num_attention_heads=8)).at(q=1)
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    for options, message in [
        ({"steerings": {"wide": wide}}, "wide.safetensors cannot be served: the 'q' vectors have the shape"),
        ({"steerings": {"other": unrelated}}, "other.safetensors cannot be served: .* whose weights are not these"),
        ({"family": "granite"}, "cannot steer GraniteForCausalLM"),
        ({"runner": "pooling"}, "only requests to generate"),
        ({"kv_transfer_config": connector}, "cannot steer with --kv-transfer-config"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            engine.start(**options)
    engine.start(steerings={"own": dk.estimate(small_model(), tiny_tokenizer(), pairs).at(v=1)})
    engine.check([{"own": 1}])


@pytest.mark.parametrize("theirs", ["other", ""], ids=["other files", "no plugin"])
def test_a_worker_without_the_same_steerings_stops_the_start(engine, theirs):
    """As on a second node."""
    engine.start()
    other = save_steerings(engine.root / "other", STEERINGS | {"warm": 2 * STEERINGS["warm"]})
    engine.call("set_variable", name="DISCO_STEERINGS", value=theirs and other)
    engine.call("set_variable", name="VLLM_WORKER_MULTIPROC_METHOD", value="spawn")
    try:
        with pytest.raises(RuntimeError, match="not every worker has these steerings"):
            engine.start(distributed_executor_backend="mp")
    finally:
        engine.call("set_variable", name="DISCO_STEERINGS", value=engine.root / "steerings")


def test_beside_a_lora_adapter(engine):
    engine.start(enable_lora=True, lora_dtype="float16")
    adapted = with_lora(engine.model, "default")
    for name, weight in adapted.named_parameters():
        weight.data = weight.data.half().float() if "lora" in name else weight.data  # as vLLM holds them
    adapted.save_pretrained(engine.root / "adapter")
    engine.model = adapted.merge_and_unload()
    engine.check(adapter=engine.root / "adapter")


def test_speculative_decoding(engine):
    """Last, since the CPU build cannot start another engine in this process afterwards."""
    engine.start(speculative_config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1})
    engine.check(max_tokens=12)
    assert engine.call("count", name="vllm:spec_decode_num_draft_tokens") > 0

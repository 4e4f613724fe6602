"""vLLM in processes of its own, a folder of steerings, and ``dk.steer``'s results to compare with."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

import disco_kernels as dk
from tests.support import DEVICE, VOCABULARY, random_steering, tiny_model, tiny_tokenizer

PYTHON = os.environ.get("DISCO_VLLM_PYTHON", sys.executable)
# With these, vLLM stays on loopback, reports to nobody, and fits on two cores.
QUIET = {
    "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TRITON_F32_DEFAULT": "ieee",  # its attention on a GPU would otherwise round float32 to TF32
}  # fmt: skip
# One of the makers' releases on a CPU. Where no GPU is visible, it keeps its Triton kernels, which are interpreted.
if OVERLAY := os.environ.get("DISCO_VLLM_OVERLAY"):
    QUIET |= {"PYTHONPATH": OVERLAY, "VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
SMALL = {
    "dtype": "float32", "max_model_len": 256, "block_size": 32, "kv_cache_memory_bytes": 2**25,
    "max_logprobs": VOCABULARY, "enable_prefix_caching": True, "enforce_eager": True,
    "kernel_config": {"enable_jit_warmup": False},  # it would run kernels that Triton's interpreter cannot
}  # fmt: skip


def steerings_for(model):
    """Between them they use every space, and "deep" leaves the first layer alone."""
    rest = [space for space in dk.SPACES if space not in ("q", "k", "v", "residual")]
    return {
        "warm": random_steering(model, 1, "qv").at(q=0.8, v=0.5),
        "brief": random_steering(model, 2, ["k", "residual"]).at(k=0.7, residual=0.3),
        "deep": random_steering(model, 3, rest).layers(1).at(**dict.fromkeys(rest, 0.2)),
    }


def save_steerings(folder, steerings):
    folder.mkdir(exist_ok=True)
    for name, steering in steerings.items():
        steering.save(folder / f"{name}.safetensors")
    return folder


def small_model(family="llama", **changes):
    """As vLLM can run it: Gemma with tied embeddings, Gemma 3 with no cap on its scores, and Qwen with no window."""
    changes |= {"tie_word_embeddings": True} if "gemma" in family else {}
    changes |= {"attn_logit_softcapping": None} if family == "gemma3_text" else {}
    changes |= {"use_sliding_window": False} if "qwen" in family else {}
    return tiny_model(family, hidden_size=128, initializer_range=0.1, **changes)


def save_model(folder, family="llama", **changes):
    (model := small_model(family, **changes)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


def text_of(weights):
    return ",".join(f"{name}={weight}" for name, weight in weights.items())


@torch.no_grad()
def true_logprobs(model, steerings, weights, prompt, answer):
    """``[answer tokens, vocabulary]``"""
    named = {name: steerings[name] for name in weights}
    dk.patch(model, backend="torch")
    with dk.steer(model, named, weights=weights) if named else contextlib.nullcontext():
        logits = model(torch.tensor([prompt + answer[:-1]], device=DEVICE)).logits
    return logits[0, len(prompt) - 1 :].float().log_softmax(-1).cpu()


@contextlib.contextmanager
def running(arguments, variables, **options):
    """vLLM's Python. When the block ends, so do the processes that it started."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | QUIET | variables
    command = [PYTHON, "-P", *map(str, arguments)]
    with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)  # to release its shared memory
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def engines(variables):
    """Yields a function that calls a method of ``engine.Engines``."""
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running([Path(__file__).with_name("engine.py")], variables, **pipes) as process:

        def call(method, **arguments):
            print(json.dumps([method, arguments], default=str), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline() or '{"error": "the process has ended"}')
            if "error" in reply:
                raise RuntimeError(reply["error"])
            return reply["result"]

        yield call

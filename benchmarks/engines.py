"""Peers that run in processes of their own: vLLM and llama.cpp. One that is absent gives no contender."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
import torch

import disco_kernels as dk

LOOPBACK = "127.0.0.1"
VLLM_PYTHON, VLLM_MODE = os.environ.get("DISCO_VLLM_PYTHON"), os.environ.get("DISCO_VLLM_MODE", "compiled")
VLLM_ENVIRONMENT = {
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    # By default it keeps a core for its front end, and would have fewer than the other contenders.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": str(torch.get_num_threads()),
}


@contextlib.contextmanager
def running(command, **options):
    # In a group of its own, a suspended process is hung up on if this one is killed.
    with psutil.Popen(list(map(str, command)), process_group=0, text=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for each in family(process):
                    each.kill()


def family(process):
    return [*process.children(recursive=True), process]


def in_turns(process, generate):
    """Keeps the process suspended between calls, since idle OpenMP threads spin and would slow the next contender."""
    members = family(process)

    def tell(action):
        for each in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(each, action)()

    def turn(ids, new, *more):
        tell("resume")
        made = generate(ids.tolist(), new, *more)
        tell("suspend")
        assert made == [new] * len(ids), made

    tell("suspend")
    return turn


@contextlib.contextmanager
def vllm(model, steering):
    """On an export of the steering, under the Python that DISCO_VLLM_PYTHON names."""
    if model.dtype != torch.bfloat16 or not VLLM_PYTHON:
        yield {}
        return
    with tempfile.TemporaryDirectory() as folder:
        export = dk.export(model.name_or_path, steering, Path(folder, "export"), q=1.0, v=1.0)
        with vllm_engine(export) as generate:
            yield {f"vLLM, {VLLM_MODE}": generate}


@contextlib.contextmanager
def vllm_engine(model, variables=(), **options):
    """Yields a function of prompts, the number of new tokens and, if there is one, each prompt's steering."""
    options |= {"enforce_eager": {"eager": True, "compiled": False}[VLLM_MODE]}
    command = [VLLM_PYTHON, "-P", Path(__file__).with_name("vllm_worker.py"), model, json.dumps(options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(command, env=os.environ | VLLM_ENVIRONMENT | dict(variables), **pipes) as process:

        def generate(prompts, new, steerings=None):
            print(json.dumps([prompts, new, steerings or [None] * len(prompts)]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        if not process.stdout.readline():
            raise RuntimeError("vLLM did not start; DISCO_VLLM_MODE=eager needs no compiler")
        yield in_turns(process, generate)


@contextlib.contextmanager
def llama_cpp(model, _):
    """Unsteered, since its control vectors reach only the residual stream. ``llama-server`` is looked for on PATH."""
    if not (program := shutil.which("llama-server")):
        yield {}
        return
    from benchmarks.gguf_model import write_gguf

    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, body=None):
        with direct.open(f"http://{LOOPBACK}:{port}/{route}", body and json.dumps(body).encode()) as reply:
            return json.load(reply)

    def generate(prompts, new):
        greedy = {"samplers": ["top_k"], "top_k": 1, "ignore_eos": True}
        rows = ask(
            "completion", {"prompt": prompts, "n_predict": new, "response_fields": ["tokens_predicted"]} | greedy
        )
        return [row["tokens_predicted"] for row in (rows if isinstance(rows, list) else [rows])]

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, path := Path(folder, "model.gguf"))
        command = [
            program, "--model", path, "--host", LOOPBACK, "--port", port, "--offline", "--no-webui",
            "--threads", torch.get_num_threads(), "--parallel", 32, "--ctx-size", 32 * 768,
            "--no-cache-prompt", "--cache-ram", 0, "--log-verbosity", 1,
        ]  # fmt: skip
        with running(command) as process:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.1)
            else:
                raise RuntimeError("llama-server did not start")
            yield {"llama.cpp": in_turns(process, generate)}

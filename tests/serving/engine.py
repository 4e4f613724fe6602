"""Runs under vLLM's own Python, and answers each line of ``[method, arguments]`` with a line of JSON.

One process serves many engines in turn, since importing vLLM takes longer than any test.
"""

import contextlib
import gc
import json
import os
import sys
import traceback
from unittest import mock


@contextlib.contextmanager
def compiling_as_on_a_gpu():
    """On a CPU, vLLM would swap its own compiler, which cuts the model into pieces, for a plainer one."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def keep_mode(config):
        update(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.compile_sizes = []

    with (
        mock.patch.object(CpuPlatform, "check_and_update_config", staticmethod(keep_mode)),
        mock.patch.object(FixFunctionalizationPass, "__call__", lambda *_: None),  # it names CUDA's kernels
    ):
        yield


class Engines:
    llm = None

    def start(self, model, piecewise=False, **options):
        from vllm import LLM
        from vllm.distributed import cleanup_dist_env_and_memory
        from vllm.model_executor.models import registry
        from vllm.platforms import current_platform

        registry._run_in_subprocess = lambda inspect: inspect()  # it would import vLLM again for each family
        if self.llm:
            self.llm.llm_engine.engine_core.shutdown()
            self.llm = None
            gc.collect()
        cleanup_dist_env_and_memory()
        with compiling_as_on_a_gpu() if piecewise and current_platform.is_cpu() else contextlib.nullcontext():
            self.llm = LLM(model, skip_tokenizer_init=True, disable_log_stats=False, **options)

    def pieces_compiled(self):
        from vllm.compilation.counter import compilation_counter

        return compilation_counter.num_piecewise_graphs_seen

    def generate(self, requests, adapter=None):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        prompts = [{"prompt_token_ids": each.pop("prompt"), "cache_salt": each.pop("salt", None)} for each in requests]
        sampling = [SamplingParams(**each, ignore_eos=True, detokenize=False) for each in requests]
        return [
            {
                "cached": row.num_cached_tokens,
                "tokens": [list(answer.token_ids) for answer in row.outputs],
                "logprobs": [
                    [[step[token].logprob for token in sorted(step)] for step in answer.logprobs or ()]
                    for answer in row.outputs
                ],
            }
            for row in self.llm.generate(
                prompts, sampling, use_tqdm=False, lora_request=adapter and LoRARequest("a", 1, adapter)
            )
        ]

    def requests_remembered(self):
        return self.llm.collective_rpc(lambda worker: len(worker.model_runner.disco_mixes))

    def admit_piece(self, steering):
        from vllm import SamplingParams

        sampling, prompt = SamplingParams(extra_args={"steering": steering}), {"prompt_token_ids": [2]}
        self.llm.llm_engine.input_processor.process_inputs("piece", prompt, sampling, ("generate",), resumable=True)

    def set_variable(self, name, value):
        """For the processes that start later."""
        os.environ[name] = value

    def count(self, name):
        """One of vLLM's counters."""
        return sum(each.value for each in self.llm.get_metrics() if each.name == name)


def main():
    replies, engines = os.fdopen(os.dup(1), "w"), Engines()
    os.dup2(2, 1)  # vLLM logs to the standard output
    for method, arguments in map(json.loads, sys.stdin):
        try:
            reply = {"result": getattr(engines, method)(**arguments)}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()

"""Runs under vLLM's own Python: answers each line of ``[prompts, new tokens, steerings]`` with each row's length."""

import json
import os
import sys


def serve(folder, options):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to the standard output
    from vllm import LLM, SamplingParams

    engine = LLM(
        folder, dtype="bfloat16", max_model_len=1024, enable_prefix_caching=False, distributed_executor_backend="uni",
        skip_tokenizer_init=True, **json.loads(options),
    )  # fmt: skip
    print("ready", file=replies, flush=True)
    for prompts, new, steerings in map(json.loads, sys.stdin):
        settings = {"max_tokens": new, "ignore_eos": True, "temperature": 0, "detokenize": False}
        greedy = [SamplingParams(**settings, extra_args=each and {"steering": each}) for each in steerings]
        rows = engine.generate([{"prompt_token_ids": each} for each in prompts], greedy, use_tqdm=False)
        print(json.dumps([len(row.outputs[0].token_ids) for row in rows]), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])

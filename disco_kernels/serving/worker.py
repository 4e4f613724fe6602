"""In each of vLLM's workers: hooks the model, and before each step tells the tables whose tokens are where."""

from pathlib import Path
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.v1.worker.worker_base import WorkerBase

from ..compat import VLLM_PREPARE_INPUTS
from ..runtime.identity import digest
from .mix import Mix, mix_of, weights_in
from .sites import Shard, final_norm_of
from .support import folder_for, geometry_of
from .tables import Tables
from .wrapping import after, before

CONFIRM = "confirm_disco_steerings"  # a worker's method, which raises unless its folder has the given digest


def install(path: str) -> None:
    def prepare(_: None, worker: Any, *__: Any, **___: Any) -> None:
        after(worker, "load_model", lambda *_, **__: _attach(worker, path))

    after(WorkerBase, "__init__", prepare)  # whatever the device's own class of worker is


def _attach(worker: Any, path: str) -> None:
    """After the weights and any LoRA layers are in place, and before the model is compiled or captured."""
    config, runner = worker.vllm_config, worker.model_runner
    folder, model, limits = folder_for(config, path), runner.get_model(), config.scheduler_config
    if (norm := final_norm_of(model)) is not None and config.load_config.load_format != "dummy":
        folder.check_weights(norm)
    shard = Shard(geometry_of(config), get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size())
    sizes, graphs = (limits.max_num_seqs, limits.max_num_batched_tokens), not config.model_config.enforce_eager
    tables = Tables(model, folder.offsets, shard, *sizes, runner.device, graphs)
    _part_compile_cache(config, digest(tables.layout))
    _follow_requests(runner, tables)
    own = folder.digest()

    def confirm(expected: str) -> None:
        if own != expected:
            raise ValueError(f"the steerings in {path} on rank {worker.rank} differ from the front end's")

    setattr(worker, CONFIRM, confirm)


def _part_compile_cache(config: Any, layout: str) -> None:
    """vLLM's cache of compiled models does not notice hooks, and would give back a model with other ones, or none."""
    config.additional_config = {**config.additional_config, "disco_kernels": layout}
    if own := config.compilation_config.cache_dir:  # vLLM uses a folder that the user chose whatever the settings
        config.compilation_config.cache_dir = str(Path(own, f"disco-{layout}"))


def _follow_requests(runner: Any, tables: Tables) -> None:
    mixes: dict[str, Mix] = {}  # a preempted request stays until it finishes
    runner.disco_mixes = mixes

    def note(scheduled: Any) -> None:
        for request_id in scheduled.finished_req_ids:
            mixes.pop(request_id, None)
        for request in scheduled.scheduled_new_reqs:
            mixes[request.req_id] = mix_of(weights_in(getattr(request.sampling_params, "extra_args", None)))

    def select(request_ids: list[str], query_start_loc: Any) -> None:
        tables.select([mixes[each] for each in request_ids], query_start_loc)

    before(runner, "execute_model", lambda scheduler_output, *_, **__: note(scheduler_output))
    if hasattr(runner, "prepare_inputs"):  # the second model runner
        after(runner, "prepare_inputs", lambda batch, *_, **__: select(batch.req_ids, batch.query_start_loc))
    else:
        after(
            runner, VLLM_PREPARE_INPUTS, lambda *_, **__: select(runner.input_batch.req_ids, runner.query_start_loc.gpu)
        )

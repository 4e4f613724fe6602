"""A request's way into vLLM: a bad one is refused alone, and a good one gets its steering's cache salt."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from vllm.entrypoints.generate.generative_scoring.serving import ServingGenerativeScoring
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger
from vllm.utils.torch_utils import set_default_torch_num_threads
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine

from . import FOLDER_VARIABLE
from .folder import Folder
from .mix import FIELD, Mix, salt_for
from .support import folder_for
from .worker import CONFIRM
from .wrapping import after, before

_LOG = init_logger("vllm.disco_kernels")  # only loggers below vLLM's own are shown
# vLLM may fork this process next, and a child hangs if its parent has used OpenMP's threads.
_one_thread = functools.partial(set_default_torch_num_threads, 1)


class _Admission:
    """Holds the folder of this process's latest engine. An engine's core may run in a process of its own."""

    def __init__(self, path: str) -> None:
        with _one_thread():
            self._path, self._folder = path, Folder(path)

    def start(self, _: None, processor: Any, *__: Any, **___: Any) -> None:
        with _one_thread():
            self._folder = processor.disco_folder = folder_for(processor.vllm_config, self._path)
        processor.disco_confirmed = False
        _LOG.info("Requests can name these steerings: %s", ", ".join(self._folder.offsets))

    def check_http(self, request: Any, *_: Any, **__: Any) -> Mix:
        """The engine's own check comes too late for a streamed reply, whose status 200 has been sent by then."""
        if FIELD in (request.model_extra or {}):
            _refuse(f'{FIELD} belongs inside vllm_xargs, as in "vllm_xargs": {{"{FIELD}": "warm=0.5"}}')
        return _mix(self._folder, request.vllm_xargs)

    def check_beams(self, request: Any, *_: Any, **__: Any) -> None:
        if self.check_http(request):
            _refuse("beam search cannot be steered, since vLLM does not pass a request's vllm_xargs on to its beams")

    def salt(self, _: Any, request: Any) -> None:
        """In the engine's core, which every request passes, and before any of its blocks is hashed."""
        mix = _mix(self._folder, getattr(request.sampling_params, "extra_args", None), request.resumable)
        request.cache_salt = salt_for(mix, request.cache_salt)
        if getattr(request, "block_hashes", None):  # a front end's, made with the salt that it knew
            request.block_hashes = None


def install(path: str) -> None:
    admission = _Admission(path)
    after(InputProcessor, "__init__", admission.start)
    before(InputProcessor, "process_inputs", _check_inputs)
    before(EngineCore, "preprocess_add_request", admission.salt)
    for request in ChatCompletionRequest, CompletionRequest, ResponsesRequest:
        before(request, "to_sampling_params", admission.check_http)
    for request in ChatCompletionRequest, CompletionRequest:
        before(request, "to_beam_search_params", admission.check_beams)
    before(ServingGenerativeScoring, "create_generative_scoring", _check_scoring)

    # Both engines are asked for their tasks once their workers are up, and before their first request.
    before(LLMEngine, "get_supported_tasks", _confirm)
    get_supported_tasks = AsyncLLM.get_supported_tasks

    @functools.wraps(get_supported_tasks)
    async def confirmed(engine: Any) -> Any:
        if not engine.input_processor.disco_confirmed:
            with _confirming(engine.input_processor) as digest:
                await engine.collective_rpc(CONFIRM, args=(digest,))
        return await get_supported_tasks(engine)

    AsyncLLM.get_supported_tasks = confirmed


def _confirm(engine: Any) -> None:
    if not engine.input_processor.disco_confirmed:
        with _confirming(engine.input_processor) as digest:
            engine.collective_rpc(CONFIRM, args=(digest,))


@contextlib.contextmanager
def _confirming(processor: Any) -> Iterator[str]:
    """A worker on another node may have other files, or no plugin, and would then steer its part differently."""
    try:
        yield processor.disco_folder.digest()
    except Exception as error:  # vLLM passes a worker's error on under no particular type
        raise RuntimeError(
            f"not every worker has these steerings: on each node, install disco_kernels and set {FOLDER_VARIABLE} "
            f"to a copy of the same folder ({error})"
        ) from error
    processor.disco_confirmed = True


def _check_inputs(processor: Any, request_id: str, prompt: Any, params: Any, *_: Any, **options: Any) -> None:
    _mix(processor.disco_folder, getattr(params, "extra_args", None), options.get("resumable", False))


def _check_scoring(_: Any, request: Any, *__: Any, **___: Any) -> None:
    if FIELD in request.model_extra or "vllm_xargs" in request.model_extra:
        _refuse("/generative_scoring cannot be steered, since vLLM does not read its vllm_xargs")


def _mix(folder: Folder, extra_args: Mapping[str, Any] | None, resumable: bool = False) -> Mix:
    try:
        mix = folder.mix(extra_args)
    except ValueError as error:
        _refuse(str(error))
    if mix and resumable:
        _refuse("a prompt that arrives in pieces cannot be steered, since its pieces share one cache salt")
    return mix


def _refuse(reason: str) -> NoReturn:
    raise VLLMValidationError(reason, parameter=FIELD) from None  # status 400

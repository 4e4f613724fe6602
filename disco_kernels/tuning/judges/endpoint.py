"""A judge behind an OpenAI-compatible endpoint."""

import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from ...progress import progress_bar
from .address import Address
from .cache import ReplyCache, default_folder
from .chat import PROBE, Chat
from .judge import MAX_TOKENS, Reply, check_at_least, check_prompts, texts_of


class EndpointJudge:
    """Grades with a model that a server runs. Questions and answers are sent to that server.

    Args:
        base_url: Such as ``http://127.0.0.1:8000/v1``.
        model: The server's name for the model.
        api_key: By default ``OPENAI_API_KEY`` for ``https://api.openai.com``, and no key for any other host.
        concurrency: The most requests in flight.
        timeout: Seconds to wait for the server, on each attempt.
        retries: Further attempts after a time-out, a lost connection, a rate limit or a server error.
        cache: A folder for replies. True is ``disco_kernels/judges`` in the user's cache; False or None keeps none.
        max_tokens: The longest reply, reasoning included. One that is cut off has no grade.
        parameters: More fields for each request, such as ``{"reasoning_effort": "low"}``. None leaves a field out.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key: str | None = None,
        concurrency: int = 8,
        timeout: float = 300.0,
        retries: int = 5,
        cache: str | os.PathLike[str] | bool | None = True,
        max_tokens: int = MAX_TOKENS,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._address = Address(base_url, api_key)
        if not isinstance(model, str) or not model.strip():
            raise ValueError("model must be the server's name for the model that judges")
        check_at_least(1, concurrency=concurrency, max_tokens=max_tokens)
        check_at_least(0, retries=retries)
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self.name = f"{model} at {self._address.url}"
        self._concurrency = concurrency
        self._chat = Chat(self._address, model, max_tokens, parameters or {}, timeout, retries)
        self._served: set[str | None] = set()  # the models named in the latest replies
        self._cache: ReplyCache | None = None
        if cache:
            folder = default_folder() if cache is True else Path(cache)
            self._cache = ReplyCache(folder, [self._address.url, self._chat.body])

    def __repr__(self) -> str:
        return f"EndpointJudge({self.name!r})"

    @property
    def settings(self) -> dict[str, Any]:
        """The request's fields, and the model that the server says it runs, which takes a request to learn."""
        return {"request": dict(self._chat.body), "served": self._ask(PROBE).model}

    def complete(self, prompts: Sequence[str]) -> list[str]:
        """The reply to each prompt. It is empty where it was cut off, or the server refused that prompt alone.

        Raises RuntimeError if the server refuses every request or stays unreachable.
        """
        check_prompts(prompts)
        distinct = dict.fromkeys(prompts)
        cached = {prompt: reply for prompt in distinct if self._cache and (reply := self._cache.get(prompt))}
        fresh = self._fetch([prompt for prompt in distinct if prompt not in cached])
        # The model behind a name can change, and only a new reply tells.
        if cached and not fresh:
            self._note_served({self._ask(PROBE).model})
        fresh |= self._fetch([prompt for prompt, reply in cached.items() if reply.model not in self._served])
        return texts_of(self, prompts, cached | fresh)

    def _fetch(self, prompts: list[str]) -> dict[str, Reply]:
        replies: dict[str, Reply] = {}
        if not prompts:
            return replies
        stop = threading.Event()

        def fetch(prompt: str) -> None:
            if stop.is_set():
                return
            try:
                replies[prompt] = self._ask(prompt)
            except RuntimeError:
                stop.set()
                raise
            if self._cache:
                self._cache.put(prompt, replies[prompt])

        with (
            progress_bar("Judging", "prompt", None, total=len(prompts)) as bar,
            ThreadPoolExecutor(self._concurrency) as pool,
        ):
            try:
                for future in as_completed([pool.submit(fetch, prompt) for prompt in prompts]):
                    future.result()
                    bar.update()
            finally:  # on an error or Ctrl-C, requests in flight finish and are cached, and no more begin
                stop.set()
        self._note_served({reply.model for reply in replies.values()})
        return replies

    def _ask(self, prompt: str) -> Reply:
        try:
            return self._chat.ask(prompt)
        except RuntimeError as error:
            kept = ". Finished replies are cached" if self._cache else ""
            failure = RuntimeError(f"the judge {self.name} failed: {error}{kept}")
        raise failure

    def _note_served(self, models: set[str | None]) -> None:
        if len(names := sorted(filter(None, self._served | models))) > 1:
            message = f"the judge {self.name} has replied as {' and '.join(names)}, whose grades may not be comparable"
            warnings.warn(message, stacklevel=2)
        self._served = models

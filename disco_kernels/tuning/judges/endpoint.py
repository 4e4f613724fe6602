"""A judge behind an OpenAI-compatible endpoint."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from ...progress import progress_bar
from .address import Address
from .cache import ReplyCache, default_folder
from .judge import check_at_least, check_prompts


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
        max_tokens: The longest reply.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key: str | None = None,
        concurrency: int = 8,
        timeout: float = 60.0,
        retries: int = 5,
        cache: str | os.PathLike[str] | bool | None = True,
        max_tokens: int = 32,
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
        self._settings = {"model": model, "temperature": 0, "max_tokens": max_tokens}
        self._client = _client_for(self._address, timeout, retries)
        self._cache: ReplyCache | None = None
        if cache:
            folder = default_folder() if cache is True else Path(cache)
            self._cache = ReplyCache(folder, [self._address.url, self._settings])

    def __repr__(self) -> str:
        return f"EndpointJudge({self.name!r})"

    def complete(self, prompts: Sequence[str]) -> list[str]:
        """The reply to each prompt. Raises RuntimeError if the server refuses a request or stays unreachable."""
        check_prompts(prompts)
        replies = {prompt: self._cache.get(prompt) if self._cache else None for prompt in dict.fromkeys(prompts)}
        waiting = [prompt for prompt, reply in replies.items() if reply is None]
        stop = threading.Event()
        with (
            progress_bar("Judging", "prompt", None, total=len(waiting)) as bar,
            ThreadPoolExecutor(self._concurrency) as pool,
        ):
            try:
                futures = {pool.submit(self._fetch, prompt, stop): prompt for prompt in waiting}
                for future in as_completed(futures):
                    replies[futures[future]] = future.result()
                    bar.update()
            finally:  # on an error or Ctrl-C, requests in flight finish and are cached, and no more begin
                stop.set()
        return [replies[prompt] or "" for prompt in prompts]

    def _fetch(self, prompt: str, stop: threading.Event) -> str | None:
        if stop.is_set():
            return None
        try:
            reply = self._address.redact(self._request(prompt))
        except Exception as error:  # whatever the client raises may quote the key
            problem = self._address.redact(_describe(error))
        else:
            if self._cache:
                self._cache.put(prompt, reply)
            return reply
        stop.set()
        kept = ". Finished replies are cached" if self._cache else ""
        # Raised outside the handler, so that the client's error is not chained to this one.
        raise RuntimeError(f"the judge {self.name} failed: {' '.join(problem.split()):.300}{kept}")

    def _request(self, prompt: str) -> str:
        response = self._client.chat.completions.create(
            messages=[{"role": "user", "content": prompt}], **self._settings
        )
        if getattr(response, "choices", None) is None:
            raise ValueError(f"its answer is not a chat completion: {response}")
        return (response.choices[0].message.content or "") if response.choices else ""


def _describe(error: Exception) -> str:
    # The client says only "Connection error."; the cause says which.
    return str(error).rstrip(".") + (f" ({error.__cause__})" if error.__cause__ else "")


def _client_for(address: Address, timeout: float, retries: int) -> Any:
    try:
        import openai
    except ImportError as error:
        raise ImportError("EndpointJudge needs the openai package: pip install openai") from error
    headers: dict[str, Any] = {"Authorization": address.authorization}
    if not address.is_openai:
        headers |= {"OpenAI-Organization": openai.Omit(), "OpenAI-Project": openai.Omit()}
    return openai.OpenAI(
        base_url=address.url,
        api_key="unused",  # or the client would take the environment's
        default_headers=headers,
        timeout=timeout,
        max_retries=retries,
        http_client=openai.DefaultHttpxClient(follow_redirects=False),  # prompts go only where the user said
    )

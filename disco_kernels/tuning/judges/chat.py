"""One prompt's request to an OpenAI-compatible server, and what comes back."""

import json
from collections.abc import Mapping
from typing import Any

from .address import Address
from .judge import CUT_OFF, Reply

PROBE = "Reply with the number 1."  # no filter objects to it, and it fits any context
_OURS = ("model", "messages", "stream")
_MAY_BLAME_THE_PROMPT = (400, 403, 413, 422, 451)
# Servers have many words for a finished reply, so those for an unfinished one are listed.
_UNFINISHED = {
    **dict.fromkeys(("length", "model_length"), CUT_OFF),
    **dict.fromkeys(("abort", "error", "insufficient_system_resource"), "the server broke off its reply"),
    "content_filter": "the server's content filter stopped the reply",
}


class Chat:
    """Sends prompts to a server. ``body`` is a request less its message. No result or error holds a secret."""

    def __init__(
        self, address: Address, model: str, max_tokens: int, parameters: Mapping[str, Any], timeout: float, retries: int
    ) -> None:
        try:
            self._chosen = json.loads(json.dumps({**parameters}, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise ValueError(f"parameters must map a request's fields to JSON values: {error}") from error
        if taken := [name for name in _OURS if name in self._chosen]:
            raise ValueError(f"parameters cannot set {taken[0]!r}, which the judge sets")
        limit = "max_completion_tokens" if "max_completion_tokens" in self._chosen else "max_tokens"
        body = {"model": model, "temperature": 0, limit: max_tokens} | self._chosen
        self.body = {name: value for name, value in body.items() if value is not None}
        self._address, self._client = address, _client_for(address, timeout, retries)
        self._refused: set[str] = set()

    def ask(self, prompt: str) -> Reply:
        """The reply to a prompt. Raises RuntimeError for a failure that any other prompt would meet too."""
        try:
            return self._read(self._send(prompt))
        except Exception as error:  # whatever the client raises may quote the key
            problem = f"{self._shown(_describe(error)):.300}"
            status = getattr(error, "status_code", None)
        if prompt == PROBE or status not in _MAY_BLAME_THE_PROMPT:
            raise RuntimeError(problem)  # outside the handler, so that the client's error is not chained to it
        # Each server words a filtered or overlong prompt differently. If a harmless one gets through, it was that.
        return Reply(problem=f"the server refused the prompt: {problem}", model=self.ask(PROBE).model)

    def _send(self, prompt: str) -> Any:
        """Sends a request, and again without any default that the server refuses, as OpenAI's reasoning models do."""
        while True:
            refused = set(self._refused)  # other threads add to it
            body = {name: value for name, value in self.body.items() if name not in refused}
            if "max_tokens" in refused:
                body["max_completion_tokens"] = self.body["max_tokens"]
            try:
                return self._client.chat.completions.create(
                    model=body.pop("model"), messages=[{"role": "user", "content": prompt}], extra_body=body
                )
            except Exception as error:
                name = getattr(error, "param", None)
                unsupported = getattr(error, "code", None) in ("unsupported_parameter", "unsupported_value")
                if not unsupported or name not in {"max_tokens", "temperature"} & body.keys() - self._chosen.keys():
                    raise
                self._refused.add(str(name))

    def _read(self, response: Any) -> Reply:
        if getattr(response, "choices", None) is None:
            raise ValueError(f"its answer is not a chat completion: {response}")
        model = self._shown(str(response.model)) if response.model else None
        if not response.choices:
            return Reply(model=model)
        choice = response.choices[0]
        if choice.finish_reason in _UNFINISHED:
            return Reply(problem=_UNFINISHED[choice.finish_reason], model=model)
        content = choice.message.content or ""
        if not isinstance(content, str):  # chunks, of which the others hold reasoning
            content = "".join(chunk["text"] for chunk in content if chunk.get("type") == "text")
        return Reply(self._address.redact(content), model=model)

    def _shown(self, text: str) -> str:
        """A server's words, as one line with no secret and no escape code."""
        return " ".join("".join(c if c.isprintable() else " " for c in self._address.redact(text)).split())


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

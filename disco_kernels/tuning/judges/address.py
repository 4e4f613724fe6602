"""Splits an endpoint into the part that may be shown and the secrets that may not."""

import base64
import json
import os
from urllib.parse import quote, unquote, urlsplit

_OPENAI_HOST = "api.openai.com"
_SHORTEST_SECRET = 4  # hiding a placeholder such as "1" would erase grades
_BAD_URL = (
    "base_url must look like http://127.0.0.1:8000/v1: http or https, a host, and no query or fragment. "
    "Pass a key as api_key, and percent-encode a password"
)


class Address:
    """An endpoint, as a ``url`` with no secret in it and the ``authorization`` header that carries the secret."""

    def __init__(self, base_url: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(base_url.strip() if isinstance(base_url, str) else "")
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:  # its message can quote a password
            valid = False
        # The HTTP client logs URLs, so a key in a query could not be kept out of logs.
        if not valid or parts.query or parts.fragment or "@" in parts.path:
            raise ValueError(_BAD_URL)
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}{parts.path.rstrip('/')}"
        self.is_openai = parts.scheme == "https" and parts.hostname == _OPENAI_HOST

        login = [unquote(parts.username or ""), unquote(parts.password or "")]
        if any(login):
            if api_key:
                raise ValueError("pass either api_key or a user and password in base_url, not both")
            token = base64.b64encode(":".join(login).encode()).decode()
            self.authorization, secrets = f"Basic {token}", [token, *login]
        else:
            if api_key is None and self.is_openai:
                api_key = os.environ.get("OPENAI_API_KEY")
            key = (api_key or "").strip()
            if not (key.isascii() and key.isprintable()):
                raise ValueError("the API key has characters that an HTTP header cannot carry")
            self.authorization, secrets = f"Bearer {key or 'none'}", [key]
        spellings = {
            spelling
            for secret in secrets
            if len(secret) >= _SHORTEST_SECRET
            for spelling in (secret, quote(secret, safe=""), json.dumps(secret)[1:-1], repr(secret)[1:-1])
        }
        self._secrets = sorted(spellings, key=len, reverse=True)  # one may contain another

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text

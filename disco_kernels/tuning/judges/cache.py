"""Replies on disk, one file each, so that processes can share a folder and a kill loses nothing finished."""

import hashlib
import json
import os
from pathlib import Path

from ...files import write_atomically
from .judge import Reply


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "disco_kernels" / "judges"


class ReplyCache:
    """Replies by prompt, among those made under the same ``settings``."""

    def __init__(self, folder: Path, settings: object) -> None:
        self._folder, self._settings = folder.expanduser().resolve(), settings
        self._folder.mkdir(parents=True, exist_ok=True)  # fail before any reply is paid for

    def get(self, prompt: str) -> Reply | None:
        try:
            entry = json.loads(self._path(prompt).read_bytes())
            return Reply(entry["text"], model=entry["model"]) if isinstance(entry["text"], str) else None
        except (FileNotFoundError, KeyError, TypeError, ValueError):  # a damaged entry is asked for again
            return None

    def put(self, prompt: str, reply: Reply) -> None:
        if reply.text.strip():  # an empty reply may be a passing fault
            path = self._path(prompt)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps({"text": reply.text, "model": reply.model}).encode())

    def _path(self, prompt: str) -> Path:
        digest = hashlib.sha256(json.dumps([self._settings, prompt], sort_keys=True).encode()).hexdigest()
        return self._folder / digest[:2] / f"{digest[2:]}.json"

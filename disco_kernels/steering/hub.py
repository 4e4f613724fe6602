"""Finds a steering's file, on this machine or on the Hugging Face Hub."""

import os
import re
from pathlib import Path

_DEFAULT_FILE = "steering.safetensors"
_REPOSITORY = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"


def locate(source: str | os.PathLike[str], filename: str | None, revision: str | None) -> Path:
    """A mistyped path must not be sent to the Hub, so only text that cannot well be one counts as an id."""
    path = Path(source)
    if path.is_dir():
        return path / (filename or _DEFAULT_FILE)
    if path.exists() or not isinstance(source, str):
        return path
    found = re.fullmatch(f"hf://{_REPOSITORY}(?:/(?P<file>.+))?", source)
    if found is None and path.suffix not in (".safetensors", ".gguf") and not path.parent.exists():
        found = re.fullmatch(_REPOSITORY, source)
    if found is None:
        return path
    from huggingface_hub import hf_hub_download

    filename = found.groupdict().get("file") or filename or _DEFAULT_FILE
    try:
        return Path(hf_hub_download(found["id"], filename, revision=revision))
    except Exception as error:  # the client's errors have no common base
        raise FileNotFoundError(
            f"there is no steering file at {source}, and the Hub gave no {filename} from {found['id']}: {error}"
        ) from error

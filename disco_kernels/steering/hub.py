"""Finds a steering's file, on this machine or on the Hugging Face Hub."""

import os
import re
from pathlib import Path

DEFAULT_FILE = "steering.safetensors"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(source: str | os.PathLike[str], filename: str | None, revision: str | None) -> Path:
    """The local file, downloaded if need be. Text that could be a mistyped path is never sent to the Hub."""
    path = Path(source)
    if path.is_dir():
        return path / (filename or DEFAULT_FILE)
    if path.exists() or not isinstance(source, str):
        return path
    if source.startswith(("hf://", "https://")):
        return _download(source, source, filename, revision)
    if _REPOSITORY.fullmatch(source) and path.suffix not in (".safetensors", ".gguf") and not path.parent.exists():
        return _download(source, f"hf://models/{source}", filename, revision)
    return path


def _download(source: str, address: str, filename: str | None, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, parse_hf_uri

    uri = parse_hf_uri(address)
    if not uri.is_repo:
        raise ValueError(f"{source} is in a bucket, and steerings are read only from repositories; download it first")
    if revision and uri.revision and revision != uri.revision:
        raise ValueError(f"{source} names the revision {uri.revision!r}, and revision= names {revision!r}")
    filename = "/".join(filter(None, [uri.path_in_repo.rstrip("/"), filename])) or DEFAULT_FILE
    try:
        return Path(hf_hub_download(uri.id, filename, repo_type=uri.type, revision=revision or uri.revision))
    except Exception as error:  # the client's errors have no common base
        raise FileNotFoundError(
            f"there is no steering file at {source}, and the Hub gave no {filename} from {uri.id}: {error}"
        ) from error

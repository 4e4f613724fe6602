"""What a served model needs besides its weights, and what its licence asks to be passed on."""

import json
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from .sources import Source, home_of

NOTE = "disco_steering.json"
_VOCABULARIES = ("tokenizer*", "tekken.json", "vocab.json", "*.tiktoken")
_TOKENIZER = (*_VOCABULARIES, "merges.txt", "*_tokens*.json", "chat_template.*", "additional_chat_templates/*")
_SETTINGS = ("*processor_config.json", "generation_config.json", NOTE)
_LICENCES = ("*LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "Notice*", "USE_POLICY*")


def write_companions(folder: Path, source: Source, tokenizer: Any) -> None:
    patterns = [*_LICENCES, *_SETTINGS, *(_TOKENIZER if tokenizer is None else ())]
    if home := _origin(source, patterns):
        _copy(home, patterns if _goes_with(home, source) else _LICENCES, folder)
    if source.model.device.type != "meta" and source.model.can_generate():
        source.model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    elif not _files(folder, _VOCABULARIES):
        warnings.warn("the model's tokenizer was not found, so the export has none; pass tokenizer=", stacklevel=3)


def _origin(source: Source, patterns: list[str]) -> Path | None:
    """The model's folder. None if it was made in memory or the folder has gone: its name is not sent to the Hub."""
    if source.name and Path(source.name).is_dir():
        return Path(source.name)
    cached = _snapshot(source)
    if (revision := cached.name if cached else source.revision) is None:
        return None
    try:
        return home_of(source.name, [*patterns, "config.json"], revision)
    except FileNotFoundError as error:
        warnings.warn(f"the export may lack some of the model's tokenizer and licence files: {error}", stacklevel=4)
        return cached


def _snapshot(source: Source) -> Path | None:
    """The model's folder in the Hub's cache. Transformers 5.27 does not record which commit a model came from."""
    try:
        repositories = [r for r in scan_cache_dir().repos if (r.repo_type, r.repo_id) == ("model", source.name)]
    except CacheNotFound:
        return None
    loadable = [
        revision
        for repository in repositories
        for revision in repository.revisions
        if source.revision in (None, revision.commit_hash)
        and any(file.file_name.endswith((".safetensors", ".bin")) for file in revision.files)
    ]
    if not loadable:
        return None
    chosen = max(loadable, key=lambda revision: ("main" in revision.refs, revision.last_modified))
    if len(loadable) > 1:
        warnings.warn(
            f"several revisions of {source.name} are cached, and the model does not say which it is; the export has "
            f"the files of {chosen.commit_hash[:8]}. For another's tokenizer, pass tokenizer=",
            stacklevel=5,
        )
    return chosen.snapshot_path


def _goes_with(home: Path, source: Source) -> bool:
    """Whether the folder's files fit the model. They may not if it came from a subfolder, or has been resized."""
    if not (path := home / "config.json").is_file():
        return False
    theirs, ours = (config.get("text_config", config) for config in (json.loads(path.read_bytes()), source.config))
    return all(theirs.get(key, ours.get(key)) == ours.get(key) for key in ("model_type", "hidden_size", "vocab_size"))


def _copy(home: Path, patterns: Sequence[str], folder: Path) -> None:
    """Copies the matching files byte for byte, so that a server reads the tokenizer that it would have read."""
    for path in _files(home, patterns):
        (copied := folder / path.relative_to(home)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copied)


def _files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]

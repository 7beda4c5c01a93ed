"""Finds an encoder's files in the Hugging Face cache, and downloads those that are missing."""

from contextlib import suppress
from pathlib import Path

from fewshot.encoders.names import RECIPE_ENCODERS
from fewshot.encoders.sentence_config import SENTENCE_FILE_PATTERNS
from fewshot.errors import UserError

CONFIG_PATTERNS = ["config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"]
CONFIG_PATTERNS += ["*.model", *SENTENCE_FILE_PATTERNS]
_WEIGHT_PATTERNS = ("model*.safetensors*", "pytorch_model*.bin*")  # the preferred format first
_MAX_TIMEOUT_SECONDS = 86_400


def find_weight_pattern(directory: Path) -> str | None:
    """Return the glob pattern of the weight files in `directory`, or None if it has none."""
    return next((pattern for pattern in _WEIGHT_PATTERNS if any(directory.glob(pattern))), None)


def _has_sentence_files(name: str, snapshot: Path) -> bool:
    """Whether `snapshot` is known to contain all of the repository's sentence-transformers files.

    transformers does not download them, and without them the pooling mode is unknown.
    """
    from huggingface_hub import get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    if name in RECIPE_ENCODERS or (snapshot / "modules.json").is_file():  # the recipes' encoders use plain mean pooling
        return True
    with suppress(CachedRepoTreeNotFoundError):
        return all(file.path != "modules.json" for file in get_cached_repo_tree(name, revision=snapshot.name))
    # A value other than None means that the cache has recorded the file as nonexistent.
    return try_to_load_from_cache(name, "modules.json", revision=snapshot.name) is not None


def download_encoder(name: str, *, needs_pooling: bool = True) -> Path:
    """Return the cached snapshot of `name`, keeping its revision. `needs_pooling` requires its pooling config."""
    from huggingface_hub import constants, snapshot_download, try_to_load_from_cache

    def is_complete(snapshot: Path) -> bool:
        return bool(find_weight_pattern(snapshot)) and (not needs_pooling or _has_sentence_files(name, snapshot))

    # Behind a proxy this is often set to decades, which overflows the HTTP client's socket timeout.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    snapshot, reason = None, "it has no PyTorch weights"
    try:
        cached_config = try_to_load_from_cache(name, "config.json")
        snapshot = Path(cached_config).parent if isinstance(cached_config, str) else None
        if snapshot and any(snapshot.glob("tokenizer*")) and is_complete(snapshot):
            return snapshot
        for pattern in _WEIGHT_PATTERNS:
            revision = snapshot.name if snapshot else None
            snapshot = Path(snapshot_download(name, revision=revision, allow_patterns=[*CONFIG_PATTERNS, pattern]))
            if is_complete(snapshot):
                return snapshot
    except Exception as error:  # huggingface_hub raises many unrelated exception types
        reason = str(error).strip().partition("\n")[0][:160].rstrip(".")
    if snapshot and find_weight_pattern(snapshot):
        raise UserError(
            f"The cached copy of {name!r} lacks its tokenizer or modules.json, which sets its pooling, and the hub "
            f"is unreachable. Run `fewshot download {name}` with a network, or pass the directory {snapshot} to "
            "use it unchanged."
        )
    raise UserError(
        f"Cannot find the encoder {name!r} as a directory or on the Hugging Face hub ({reason}). "
        "Check the name, or run `fewshot download` with network access."
    )

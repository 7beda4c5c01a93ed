"""Loads pretrained encoders from the Hugging Face hub, a directory, or an artifact that `store_encoder` wrote."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fewshot.encoders import state_dict_adapter as adapter
from fewshot.encoders.backbone import Backbone, EncoderSource
from fewshot.encoders.hub import CONFIG_PATTERNS, download_encoder, find_weight_pattern
from fewshot.encoders.names import BERT, DISTILBERT
from fewshot.encoders.sentence_config import SentenceConfig
from fewshot.errors import UserError, format_list, is_out_of_memory, translate_memory_errors
from fewshot.storage import Location, artifacts, parse_uri
from fewshot.storage.temporary import create_temporary_directory

ENCODER_FORMAT = artifacts.ArtifactFormat("encoder", 2)  # version 2 adds sentence-transformers files besides 1_Pooling


@contextmanager
def _open_encoder_files(name: str, needs_pooling: bool = True) -> Iterator[tuple[Path, str | None]]:
    """Yield a local directory with the files of encoder `name`, and its Hugging Face revision."""
    location = parse_uri(name)
    if location.is_local and not Path(str(location)).is_dir():
        snapshot = download_encoder(name, needs_pooling=needs_pooling)
        yield snapshot, snapshot.name
    elif location.is_local and artifacts.get_artifact_format(location) is None:
        yield Path(str(location)), None
    else:
        artifact = artifacts.ArtifactReader(location, ENCODER_FORMAT)
        with artifacts.translate_format_errors(location / artifacts.MANIFEST_FILE):
            artifact.validate_manifest("name", "revision")
        with create_temporary_directory() as directory:
            for file_name in artifact.files:
                (directory / file_name).parent.mkdir(exist_ok=True)
                (directory / file_name).symlink_to(artifact.get_cached_path(file_name))
            yield directory, artifact.manifest["revision"]


def store_encoder(name: str, out: Location | None) -> str:
    """Download encoder `name` to the local cache, and copy it to `out` if that is set. Return its location."""
    with _open_encoder_files(name) as (directory, revision):
        if out is None:
            return str(directory)
        with artifacts.write_artifact(out, ENCODER_FORMAT) as writer:
            writer.manifest.update(name=name, revision=revision)
            patterns = filter(None, [*CONFIG_PATTERNS, find_weight_pattern(directory)])
            for path in sorted({path for pattern in patterns for path in directory.glob(pattern)}):
                writer.write_bytes(str(path.relative_to(directory)), path.read_bytes())
        return str(out)


def _load_backbone(name: str, directory: Path, revision: str | None, cloze: bool, prompt: str | None) -> Backbone:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    auto_class: Any = transformers.AutoModelForMaskedLM if cloze else transformers.AutoModel
    model, loading_info = auto_class.from_pretrained(
        directory, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    source_tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    if model.config.is_encoder_decoder:
        raise UserError(f"{name!r} is an encoder-decoder model. Choose an encoder or a decoder embedding model.")
    if len(source_tokenizer) <= len(source_tokenizer.all_special_ids):
        raise UserError(f"The encoder {name!r} has no tokenizer files. Save its tokenizer to the same directory.")
    missing_keys = sorted(key for key in loading_info["missing_keys"] if "pooler" not in key)
    has_mask_token = source_tokenizer.mask_token_id is not None
    head = adapter.convert_cloze_head(model) if cloze and has_mask_token and not missing_keys else None
    if cloze and head is None:
        raise UserError(
            f"PGCA requires a supported language-model head, and the encoder {name!r} has none. "
            f"Choose a masked language model, such as {DISTILBERT} or {BERT}."
        )
    if missing_keys:
        raise UserError(f"The encoder {name!r} lacks the weights {format_list(missing_keys, 3)}. Download it again.")
    encoder, tokenizer = adapter.convert_encoder(model.base_model), adapter.convert_tokenizer(source_tokenizer)
    adapter.validate_conversion(model.base_model, source_tokenizer, encoder, tokenizer)
    if cloze:
        return Backbone(encoder, tokenizer, EncoderSource(name, revision, "mean"), head)
    config = SentenceConfig(directory, model.config)
    prompt = config.default_prompt if prompt is None else prompt
    tokenizer = adapter.convert_tokenizer(source_tokenizer, prompt, config.lower_case)
    source = EncoderSource(name, revision, "first" if config.pooling_modes == ["cls"] else "mean")
    prompt_ids = tokenizer.encode_tokens([prompt], encoder.max_positions)[0][0]
    prompt_token_count = len(tokenizer.special_ids.prefix + prompt_ids) if prompt else 0
    return Backbone(encoder, tokenizer, source, sentence_head=config.build_head(prompt_token_count))


def load_pretrained(name: str, *, cloze: bool = False, prompt: str | None = None) -> Backbone:
    """Load encoder `name`, with its language-model head if `cloze`. Missing weights are an error, never initialized.

    `prompt` is prepended to every text, and overrides the encoder's default prompt.
    """
    if cloze and prompt:
        raise UserError(f"PGCA does not use --prompt {prompt!r}. Put the prefix in --template.")
    with _open_encoder_files(name, needs_pooling=not cloze) as (directory, revision), translate_memory_errors(name):
        try:
            return _load_backbone(name, directory, revision, cloze, prompt)
        except Exception as error:  # transformers raises many unrelated exception types
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
            raise UserError(f"Cannot load the encoder {name!r} ({reason}). Use a complete, supported model.") from None

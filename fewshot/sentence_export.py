"""Writes a trained encoder as a directory that sentence-transformers and transformers load, with a model card."""

import json
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import tokenizers
import torch
import transformers

from fewshot.encoders.loading import ENCODER_FORMAT, load_pretrained
from fewshot.encoders.sentence_head import SentenceHead
from fewshot.encoders.state_dict_adapter import PROBE_TEXTS, convert_to_transformers
from fewshot.errors import UserError
from fewshot.methods.proto.config import ProtoConfig
from fewshot.methods.proto.model import Proto
from fewshot.model import Model
from fewshot.storage import Location
from fewshot.storage.artifacts import write_artifact
from fewshot.storage.temporary import create_temporary_directory

_TOLERANCE = 1e-4
_MODEL_CARD = """---
library_name: sentence-transformers
pipeline_tag: sentence-similarity
tags: [sentence-transformers, feature-extraction, few-shot]
{base_model}---

# A sentence encoder for few-shot classification

fewshot exported this encoder, which it derived from {origin}. The licences of that encoder and of the training data
apply. It maps a text of up to {config.max_length} tokens to a {width}-dimensional vector, to be compared by
{config.distance} distance.

```python
from sentence_transformers import SentenceTransformer

vectors = SentenceTransformer("PATH_OR_NAME").encode(["where is my parcel"])
```

Its method is `{config.method}`, and it was meta-trained on {class_count} classes. It contains only the encoder: no
prompt pool, classes, examples or calibration. Its accuracy was not measured for this card.
"""


def _write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def _write_transformer(method: Proto, directory: Path) -> None:
    tokenizer, special = method.backbone.tokenizer, method.backbone.tokenizer.special_ids
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    # The pad token is the first special token with "pad" in its name, or else the first special token.
    candidate_ids = sorted(tokenizer.reserved_ids) or [0]
    pad_token_id = min(candidate_ids, key=lambda token_id: "pad" not in str(backend.id_to_token(token_id)).lower())
    token_ids = {"pad_token": pad_token_id, "unk_token": special.unknown, "mask_token": special.mask}
    token_ids["sep_token"] = next(reversed(special.suffix), None)  # a prompt's length excludes it
    tokens = {name: backend.id_to_token(token_id) for name, token_id in token_ids.items() if token_id is not None}
    transformers.logging.disable_progress_bar()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=method.encoder.max_positions, **tokens
    ).save_pretrained(directory)
    convert_to_transformers(method.encoder, pad_token_id).save_pretrained(directory)
    _write_json(directory / "sentence_bert_config.json", {"max_seq_length": method.config.max_length})


def _get_module_config(spec: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if spec["type"] != "dense":
        return ("LayerNorm", {"dimension": spec["width"]}) if spec["type"] == "layer_norm" else ("Normalize", {})
    config = {"in_features": spec["input_width"], "out_features": spec["output_width"], "bias": spec["bias"]}
    config["activation_function"] = f"torch.nn.{spec['activation']}"
    return "Dense", config | ({"use_residual": True} if spec["residual"] else {})


def _write_sentence_modules(method: Proto, directory: Path) -> None:
    width, prompt, distance = method.encoder.width, method.backbone.tokenizer.prompt, method.config.distance
    head = method.sentence_head or SentenceHead(["cls" if method.pooling == "first" else "mean"], 0, [], width)
    pooling = {"word_embedding_dimension": width, "include_prompt": not head.skipped_tokens}
    pooling_mode = head.modes[0] if len(head.modes) == 1 else head.modes
    modules = [("Pooling", pooling | {"pooling_mode": pooling_mode}), *map(_get_module_config, head.layer_specs)]
    modules += [("Normalize", {})] if distance == "cosine" else []
    entries = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, config) in enumerate(modules, 1):
        path = f"{index}_{name}"
        entries.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"})
        _write_json(directory / path / "config.json", config)
        if name in ("Dense", "LayerNorm"):  # `head.layers` starts at module 2, after Transformer and Pooling
            safetensors.torch.save_file(head.layers[index - 2].state_dict(), directory / path / "model.safetensors")
    _write_json(directory / "modules.json", entries)
    options: dict[str, Any] = {"similarity_fn_name": distance}
    options |= {"prompts": {"default": prompt}, "default_prompt_name": "default"} if prompt else {}
    options |= {"truncate_dim": head.output_width} if method.sentence_head else {}
    _write_json(directory / "config_sentence_transformers.json", options)


def _format_model_card(model: Model, config: ProtoConfig, width: int) -> str:
    origin = model.method.backbone.origin
    # Only a hub model has a revision. Any other name is a path, which a public card must not disclose.
    is_hub_model = origin.revision and origin.name.count("/") == 1
    return _MODEL_CARD.format(
        base_model=f"base_model: {json.dumps(origin.name)}\n" if is_hub_model else "",
        origin=f"revision {origin.revision} of its base model" if origin.revision else "a local encoder",
        config=config,
        width=width,
        class_count=len(model.trained_classes),
    )


def export_sentence_encoder(model: Model, out: Location) -> float:
    """Write `model`'s encoder to `out`. Return the maximum absolute difference between its vectors and the export's."""
    method = model.method
    if not isinstance(method, Proto):
        raise UserError(
            f"--format sentence-transformers needs a selp or proto model; got {method.config.method}, whose vectors "
            "come from a cloze template. Export a classifier with --format onnx."
        )
    with write_artifact(out, ENCODER_FORMAT) as writer, create_temporary_directory() as directory:
        _write_transformer(method, directory)
        _write_sentence_modules(method, directory)
        exported = Proto(method.config.model_copy(update={"pooling": "auto"}), load_pretrained(str(directory))).eval()
        expected, actual = (proto.encode_sequences(proto.tokenize(PROBE_TEXTS)[0]) for proto in (method, exported))
        if not (difference := torch.dist(actual, expected, torch.inf).item()) <= _TOLERANCE:
            raise UserError(f"Cannot export {method.backbone.origin.name}: the vectors differ by {difference:.1e}.")
        (directory / "README.md").write_text(_format_model_card(model, method.config, expected.shape[1]))
        writer.manifest.update(name="export", revision=None)
        for path in sorted(filter(Path.is_file, directory.rglob("*"))):
            with writer.open_for_writing(str(path.relative_to(directory))) as target:
                shutil.copyfile(path, target)
    return difference

"""A model stored as a low-rank difference from its published encoder. It is merged into the encoder at load."""

import hashlib

import torch
from torch import Tensor

from fewshot.config.schema import MethodConfig
from fewshot.encoders.backbone import read_tensors, write_tensors
from fewshot.encoders.loading import ENCODER_FORMAT, load_pretrained
from fewshot.errors import UserError
from fewshot.methods.base import Method
from fewshot.methods.registry import build_method
from fewshot.model import ADAPTER, Model
from fewshot.model_format import deserialize_settings, serialize_tensor_names
from fewshot.storage import Location, parse_uri
from fewshot.storage.artifacts import (
    MANIFEST_FILE,
    ArtifactReader,
    get_artifact_format,
    translate_format_errors,
    write_artifact,
)
from fewshot.storage.serializer import FormatError, validate_keys
from fewshot.training.optimizer import PRETRAINED_PREFIXES

_WEIGHTS = "adapter.safetensors"


def _build_base(name: str, config: MethodConfig, prompt: str) -> tuple[Method, dict[str, Tensor], str]:
    """Return the untrained method on encoder `name`, its tensors by stored name, and the pretrained ones' checksum."""
    with torch.random.fork_rng(devices=[]):
        method = build_method(config, load_pretrained(name, cloze=config.requires_cloze_head, prompt=prompt))
    tensors, digest = serialize_tensor_names(method.state_dict()), hashlib.sha256()
    for key in sorted(tensors):
        if key.startswith(PRETRAINED_PREFIXES):
            digest.update(tensors[key].contiguous().numpy())
    return method, tensors, digest.hexdigest()


def _compress_difference(key: str, difference: Tensor, rank: int) -> dict[str, Tensor]:
    if not difference.any():
        return {}
    if difference.ndim != 2 or rank * sum(difference.shape) >= difference.numel():
        return {f"{key}/difference": difference.half()}
    left, singular_values, right = torch.linalg.svd(difference, full_matrices=False)
    roots = singular_values[:rank].sqrt()  # shared by both factors, which keeps them in fp16's normal range
    return {f"{key}/left": (left[:, :rank] * roots).half(), f"{key}/right": (roots[:, None] * right[:rank]).half()}


def export_adapter(model: Model, out: Location, rank: int, scale: float) -> None:
    """Write `scale` times the difference of `model` from its base encoder to `out`, with matrices of `rank`."""
    method, backbone = model.method, model.method.backbone
    if get_artifact_format(parse_uri(backbone.origin.name)) not in (None, ENCODER_FORMAT.name):
        raise UserError(
            f"An adapter needs a published encoder as its base; this model started from {backbone.origin.name}."
        )
    _, base, checksum = _build_base(backbone.origin.name, method.config, backbone.tokenizer.prompt)
    tensors: dict[str, Tensor] = {}
    for key, tensor in serialize_tensor_names(method.state_dict()).items():
        is_pretrained = key.startswith(PRETRAINED_PREFIXES)
        tensors |= _compress_difference(key, scale * (tensor - base[key]), rank) if is_pretrained else {key: tensor}
    with out.acquire_lock(), write_artifact(out, ADAPTER) as writer:
        write_tensors(writer, _WEIGHTS, tensors)
        writer.manifest.update(
            base={"name": backbone.origin.name, "sha256": checksum, "prompt": backbone.tokenizer.prompt},
            **model.serialize_metadata(),
        )


@torch.no_grad()
def read_adapter(reader: ArtifactReader) -> Model:
    """Load the adapter's base encoder, verify its checksum, and merge the adapter into it."""
    manifest = reader.manifest
    with translate_format_errors(reader.location / MANIFEST_FILE):
        reader.validate_manifest("base", "settings", "trained_classes", "class_samples", "label_words")
        validate_keys(base := manifest["base"], ("name", "sha256", "prompt"))
        method, tensors, checksum = _build_base(
            base["name"], deserialize_settings(manifest["settings"]), base["prompt"]
        )
        if checksum != base["sha256"]:
            raise UserError(
                f"{reader.location} adapts the encoder {base['name']!r} with checksum {base['sha256'][:12]}, and this "
                f"copy has {checksum[:12]}. Download that encoder again."
            )
        stored = read_tensors(reader, _WEIGHTS)
        for key, tensor in tensors.items():  # these share the parameters' memory
            if not key.startswith(PRETRAINED_PREFIXES):
                tensor.copy_(stored.pop(key))
            elif f"{key}/left" in stored:
                tensor.add_(stored.pop(f"{key}/left").float() @ stored.pop(f"{key}/right").float())
            elif f"{key}/difference" in stored:
                tensor.add_(stored.pop(f"{key}/difference"))
        if stored:
            raise FormatError(f"it does not describe the tensor {min(stored)!r}")
    return Model.from_manifest(method, manifest)

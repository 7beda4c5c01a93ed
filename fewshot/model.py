"""A stored model: a method's weights, tokenizer and settings in one directory that loads without a network."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fewshot.config.schema import Device, Precision
from fewshot.encoders.backbone import Backbone, read_tensors, write_tensors
from fewshot.encoders.linear import HAS_ONEDNN, Linear
from fewshot.errors import UserError, translate_memory_errors
from fewshot.methods.base import Method
from fewshot.methods.registry import build_method
from fewshot.model_format import (
    deserialize_settings,
    deserialize_tensor_names,
    migrate_manifest,
    serialize_settings,
    serialize_tensor_names,
)
from fewshot.storage import Location, Uri, parse_uri
from fewshot.storage.artifacts import (
    MANIFEST_FILE,
    ArtifactFormat,
    ArtifactReader,
    ArtifactWriter,
    get_artifact_format,
    read_artifact,
    translate_format_errors,
    write_artifact,
)
from fewshot.storage.serializer import FormatError, validate_keys

MODEL = ArtifactFormat("model", 2)
CLASSIFIER = ArtifactFormat("classifier", 2)  # a model, with further files
ADAPTER = ArtifactFormat("adapter", 1)
WEIGHTS = "model.safetensors"
_MANIFEST_KEYS = (
    "format",
    "version",
    "files",
    "encoder",
    "settings",
    "trained_classes",
    "class_samples",
    "label_words",
)


@dataclass
class Model:
    method: Method
    trained_classes: dict[str, str] = field(default_factory=dict)  # label -> readable name
    # Label -> fingerprints of a few texts, which identify a trained class under any label.
    class_samples: dict[str, list[int]] = field(default_factory=dict)

    def write(self, writer: ArtifactWriter, weights: dict[str, Tensor] | None = None) -> None:
        """Add the model to `writer`. `weights` is a snapshot to write in place of the current weights."""
        method = self.method
        method.backbone.write_config(writer)
        write_tensors(writer, WEIGHTS, serialize_tensor_names(weights or method.state_dict()))
        writer.manifest.update(self.serialize_metadata())

    def serialize_metadata(self) -> dict[str, Any]:
        """Return the manifest entries that a model and an adapter share."""
        return {
            "settings": serialize_settings(self.method.config),
            "trained_classes": self.trained_classes,
            "class_samples": self.class_samples,
            "label_words": self.method.label_words,
        }

    @classmethod
    def from_manifest(cls, method: Method, manifest: dict[str, Any]) -> Model:
        """Return the loaded `method` as a model, with the metadata in `manifest`."""
        method.label_words = manifest["label_words"]
        return cls(method.eval(), manifest["trained_classes"], manifest["class_samples"])

    def validate_prompt(self, prompt: str | None) -> None:
        if prompt not in (None, stored_prompt := self.method.backbone.tokenizer.prompt):
            raise UserError(f"--prompt {prompt!r} differs from the model's prompt, {stored_prompt!r}. Leave it out.")

    def save(self, location: Location) -> None:
        with write_artifact(location, MODEL, replace=True) as writer:
            self.write(writer)

    @classmethod
    def read(cls, reader: ArtifactReader) -> Model:
        with translate_format_errors(reader.location / MANIFEST_FILE), translate_memory_errors(reader.location):
            manifest = migrate_manifest(reader.manifest)
            validate_keys(manifest, _MANIFEST_KEYS)
            with torch.random.fork_rng(devices=[]):
                backbone = Backbone.from_config(manifest["encoder"], reader.read_bytes("tokenizer.json").decode())
                method = build_method(deserialize_settings(manifest["settings"]), backbone)
            _load_weights(method, deserialize_tensor_names(read_tensors(reader, WEIGHTS)))
            return cls.from_manifest(method, manifest)

    @classmethod
    def load(cls, uri: Uri) -> Model:
        """Load the model, checkpoint, adapter or finished run at `uri`."""
        if get_artifact_format(location := get_model_location(uri)) == ADAPTER.name:
            from fewshot.adapter import read_adapter

            return read_artifact(location, ADAPTER, read_adapter)
        return read_artifact(location, MODEL, cls.read)


def find_trained_model(uri: Uri) -> Model | None:
    """Return the model of a run, a checkpoint, an adapter or a classifier at `uri`, or else None."""
    location = get_model_location(uri)
    kind = get_artifact_format(location)
    if kind not in (MODEL.name, CLASSIFIER.name, ADAPTER.name) and location == parse_uri(uri):
        return None
    return read_artifact(location, CLASSIFIER, Model.read) if kind == CLASSIFIER.name else Model.load(location)


def _load_weights(method: Method, weights: dict[str, Tensor]) -> None:
    """The manifest has no checksum of its own, so its corruption shows as a missing tensor or a wrong shape."""
    expected, actual = (
        {name: tensor.shape for name, tensor in state.items()} for state in (method.state_dict(), weights)
    )
    if mismatches := expected.items() ^ actual.items():
        raise FormatError(f"it does not describe the tensor {min(mismatches)[0]!r}")
    method.load_state_dict(weights)


def get_model_location(uri: Uri) -> Location:
    """Return `uri`, or its `model/` directory if it is a run."""
    location = parse_uri(uri)
    return location / "model" if get_artifact_format(location) == "run" else location


def select_device(requested: Device) -> torch.device:
    if requested == "gpu" and not torch.cuda.is_available():
        raise UserError("--device gpu was given, but PyTorch sees no GPU here. Use --device cpu, or a CUDA build.")
    return torch.device("cuda" if requested != "cpu" and torch.cuda.is_available() else "cpu")


def move_to_device(method: Method, device: torch.device, precision: Precision = "auto") -> Method:
    """Move `method` to `device`, and set its encoder's `precision`."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    method.encoder.bf16 = precision == "bf16" or (precision == "auto" and has_bf16)
    linears = [module for module in method.encoder.modules() if isinstance(module, Linear)]
    if precision == "int8" and not (linears and device.type == "cpu" and HAS_ONEDNN):
        raise UserError("int8 needs --device cpu, AVX2, and a BERT, RoBERTa or MPNet architecture. Use fp32.")
    for linear in linears:
        linear.int8 = precision == "int8"
    with translate_memory_errors(method.backbone.origin.name):
        return method.to(device)

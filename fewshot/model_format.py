"""The stored keys of a model: its settings and its tensor names. Renaming an attribute changes only a value here."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from fewshot.config.schema import MethodConfig
from fewshot.methods.pgca.config import PgcaConfig
from fewshot.methods.proto.config import ProtoConfig
from fewshot.methods.registry import get_method_spec
from fewshot.methods.selp.config import SelpConfig
from fewshot.storage.serializer import FormatError, Serializer

_COMMON_KEYS = ("method", "without", "max_length", "dropout")
_PROTO_KEYS = (*_COMMON_KEYS, "pooling", "distance", "scale")
_SELP_KEYS = (*_PROTO_KEYS, "alpha", "alpha_by_shots", "beta", "prompts", "prompt_length", "center_weight")
_PGCA_PROMPT_KEYS = ("template", "label_word_count", "words_by_shots")
_PGCA_HEAD_KEYS = ("inner_steps", "inner_lr", "gcn_inner_lr", "self_share", "adversarial_weight")
SETTINGS_SERIALIZERS: dict[str, Serializer[Any]] = {
    "proto": Serializer(ProtoConfig, *_PROTO_KEYS),
    "selp": Serializer(SelpConfig, *_SELP_KEYS),
    "pgca": Serializer(PgcaConfig, *_COMMON_KEYS, *_PGCA_PROMPT_KEYS, *_PGCA_HEAD_KEYS),
}

# Stored name -> attribute path, as prefixes. # is a layer index. What follows is named by PyTorch or transformers.
_TENSOR_PREFIXES = {
    "encoder.words": "encoder.words",
    "encoder.positions": "encoder.positions",
    "encoder.segment": "encoder.segment",
    "encoder.relative_bias": "encoder.relative_bias",
    "encoder.norm": "encoder.norm",
    "encoder.layers.#.qkv": "encoder.layers.#.qkv",
    "encoder.layers.#.mix": "encoder.layers.#.attention_output",
    "encoder.layers.#.attention_norm": "encoder.layers.#.attention_norm",
    "encoder.layers.#.up": "encoder.layers.#.up",
    "encoder.layers.#.down": "encoder.layers.#.down",
    "encoder.layers.#.output_norm": "encoder.layers.#.output_norm",
    "encoder.model": "encoder.model",
    "sentence_head.layers.#.linear": "sentence_head.layers.#.linear",
    "sentence_head.layers.#.residual": "sentence_head.layers.#.residual",
    "sentence_head.layers.#.norm": "sentence_head.layers.#.norm",
    "pool.keys": "pool.keys",
    "pool.values": "pool.values",
    "log_name_scale": "log_name_scale",
    "log_sigmas": "log_sigmas",
    "cloze.dense": "cloze.dense",
    "cloze.norm": "cloze.norm",
    "template.words": "template.words",
    "gcn.weights": "gcn.weights",
    "gcn.activations": "gcn.activations",
    "gcn.log_sharpness": "gcn.log_inverse_temperature",
    "gcn.same_class": "gcn.same_class_bias",
    "log_gcn_scale": "log_gcn_scale",
    "discriminator.network": "discriminator.network",
}


def _rename_tensors[T](tensors: Mapping[str, T], prefixes: Mapping[str, str]) -> dict[str, T]:
    # An optimizer's state follows a parameter's name after a slash.
    rules = [
        (re.compile(re.escape(old).replace(r"\#", r"(\d+)") + "(?=[./]|$)"), new.replace("#", r"\g<1>"))
        for old, new in prefixes.items()
    ]

    def rename(name: str) -> str:
        for pattern, replacement in rules:
            if match := pattern.match(name):
                return match.expand(replacement) + name[match.end() :]
        return name  # of an external method; loading refuses a name that the method lacks

    return {rename(name): tensor for name, tensor in tensors.items()}


def serialize_tensor_names[T](tensors: Mapping[str, T]) -> dict[str, T]:
    return _rename_tensors(tensors, {path: stored for stored, path in _TENSOR_PREFIXES.items()})


def deserialize_tensor_names[T](tensors: Mapping[str, T]) -> dict[str, T]:
    return _rename_tensors(tensors, _TENSOR_PREFIXES)


def _get_serializer(method: str) -> Serializer[Any]:
    """An external method's stored keys are its field names."""
    config_class = get_method_spec(method).config_class
    names = [name for name in config_class.model_fields if name not in config_class.file_keys]
    return SETTINGS_SERIALIZERS.get(method) or Serializer(config_class, *names)


def serialize_settings(config: MethodConfig) -> dict[str, Any]:
    return _get_serializer(config.method).serialize(config)


def deserialize_settings(stored: Mapping[str, Any]) -> MethodConfig:
    try:
        return _get_serializer(stored["method"]).deserialize(stored)
    except ValidationError as error:
        raise FormatError(f"invalid setting {error.errors()[0]['loc'][0]!r}") from None


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest of a model or a classifier with the keys of the current version."""
    if manifest["version"] > 1:
        return manifest
    encoder, settings = manifest["encoder"] | {"prompt": "", "sentence_head": None}, manifest["settings"]
    if plain := encoder["architecture"].get("plain"):
        encoder["architecture"] = {"plain": plain | {"use_embedding_module": False}}
    if settings["method"] == "pgca":
        settings = {"words_by_shots": False} | settings
    return manifest | {"encoder": encoder, "settings": settings, "class_samples": {}}

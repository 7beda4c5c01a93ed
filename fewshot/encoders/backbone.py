"""The backbone (an encoder with its tokenizer, source and heads) and its serialization."""

from dataclasses import dataclass
from typing import Any, Literal

import safetensors.torch
from torch import Tensor, nn

from fewshot.encoders.base import Encoder
from fewshot.encoders.packed import EncoderConfig, PackedEncoder
from fewshot.encoders.padded import PaddedEncoder
from fewshot.encoders.sentence_head import SentenceHead
from fewshot.encoders.tokenizer import SpecialIds, Tokenizer
from fewshot.errors import UserError
from fewshot.storage.artifacts import ArtifactReader, ArtifactWriter
from fewshot.storage.serializer import Serializer, validate_keys


@dataclass(frozen=True)
class EncoderSource:
    """The pretrained encoder's name or path, its Hugging Face revision, and its default pooling."""

    name: str
    revision: str | None
    pooling: Literal["mean", "first"]


class ClozeHead(nn.Module):
    """A masked-language-model head without its output projection: [..., width] -> [..., embedding_width]."""

    def __init__(self, width: int, embedding_width: int, epsilon: float, approximate: str) -> None:
        super().__init__()
        self.width, self.embedding_width, self.epsilon, self.approximate = width, embedding_width, epsilon, approximate
        self.dense = nn.Linear(width, embedding_width)
        self.activation = nn.GELU(approximate)
        self.norm = nn.LayerNorm(embedding_width, epsilon)

    def forward(self, states: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(states)))


_SOURCE = Serializer(EncoderSource, "name", "revision", "pooling")
_SPECIAL_IDS = Serializer(SpecialIds, "prefix", "suffix", "mask", "unknown")
_CLOZE_HEAD = Serializer(ClozeHead, "width", "epsilon", "approximate", word_width="embedding_width")
_SENTENCE_HEAD = Serializer(SentenceHead, "skipped_tokens", pooling="modes", layers="layer_specs", width="output_width")
_PADDED = Serializer(PaddedEncoder.from_architecture, "config", "max_positions", "use_embedding_module")
_PACKED = Serializer(
    EncoderConfig,
    "width",
    "depth",
    "heads",
    "epsilon",
    vocabulary="vocabulary_size",
    positions="max_positions",
    feed_forward="feed_forward_width",
    segment="has_segment_embedding",
    relative_bias="has_relative_bias",
)


@dataclass(frozen=True)
class Backbone:
    encoder: Encoder
    tokenizer: Tokenizer
    origin: EncoderSource
    cloze: ClozeHead | None = None
    sentence_head: SentenceHead | None = None

    def write_config(self, writer: ArtifactWriter) -> None:
        """Write the tokenizer and the manifest's `encoder` entry to `writer`. The weights are stored separately."""
        writer.write_bytes("tokenizer.json", self.tokenizer.definition.encode())
        if isinstance(self.encoder, PaddedEncoder):
            architecture = {"plain": _PADDED.serialize(self.encoder)}
        else:
            assert isinstance(self.encoder, PackedEncoder)
            architecture = {"packed": _PACKED.serialize(self.encoder.config)}
        writer.manifest["encoder"] = _SOURCE.serialize(self.origin) | {
            "architecture": architecture,
            "special_ids": _SPECIAL_IDS.serialize(self.tokenizer.special_ids),
            "prompt": self.tokenizer.prompt,
            "cloze": _CLOZE_HEAD.serialize(self.cloze) if self.cloze else None,
            "sentence_head": _SENTENCE_HEAD.serialize(self.sentence_head) if self.sentence_head else None,
        }

    @classmethod
    def from_config(cls, stored: dict[str, Any], tokenizer_definition: str) -> Backbone:
        """Build the backbone that the manifest entry `stored` describes, without loading its weights."""
        validate_keys(stored, [*_SOURCE.attributes, "architecture", "special_ids", "prompt", "cloze", "sentence_head"])
        kind = "packed" if "packed" in stored["architecture"] else "plain"
        validate_keys(stored["architecture"], [kind])
        entry = stored["architecture"][kind]
        return cls(
            PackedEncoder(_PACKED.deserialize(entry)) if kind == "packed" else _PADDED.deserialize(entry),
            Tokenizer(tokenizer_definition, _SPECIAL_IDS.deserialize(stored["special_ids"]), stored["prompt"]),
            _SOURCE.deserialize({key: stored[key] for key in _SOURCE.attributes}),
            _CLOZE_HEAD.deserialize(stored["cloze"]) if stored["cloze"] else None,
            _SENTENCE_HEAD.deserialize(stored["sentence_head"]) if stored["sentence_head"] else None,
        )


def write_tensors(writer: ArtifactWriter, name: str, tensors: dict[str, Any]) -> None:
    """Write `tensors` to the safetensors file `name` of an artifact."""
    with writer.open_for_writing(name) as path:
        try:
            safetensors.torch.save_file({key: value.contiguous() for key, value in tensors.items()}, path)
        except safetensors.SafetensorError as error:
            raise UserError(f"Cannot write {writer.location / name}: {error}. Check the free disk space.") from None
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask and uses mode 600


def read_tensors(artifact: ArtifactReader, name: str) -> dict[str, Tensor]:
    """Read the safetensors file `name` of `artifact`."""
    with artifact.open_for_reading(name) as path:
        return safetensors.torch.load_file(path)

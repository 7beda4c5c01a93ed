"""Converts models and tokenizers from and to transformers. A model is packed only if `PackedEncoder` reproduces it."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import nn

from fewshot.encoders.backbone import ClozeHead
from fewshot.encoders.base import Encoder
from fewshot.encoders.packed import EncoderConfig, PackedEncoder
from fewshot.encoders.padded import PaddedEncoder
from fewshot.encoders.tokenizer import SpecialIds, Tokenizer, prepend_normalizer

PROBE_TEXTS = ["Card lost", "Where is my order? It was due on May 4."]
_PROBE_TOLERANCE = 1e-3  # relative to a vector's norm
_EMBEDDING_KEYS = {
    "words": "embeddings.word_embeddings.weight",
    "positions": "embeddings.position_embeddings.weight",
    "segment": "embeddings.token_type_embeddings.weight",
    "relative_bias": "encoder.relative_attention_bias.weight",
    "norm.weight": "embeddings.LayerNorm.weight",
    "norm.bias": "embeddings.LayerNorm.bias",
}
_LAYER_MODULES = ("qkv", "attention_output", "attention_norm", "up", "down", "output_norm")
# By model type: the path of the layer list, then a layer's query, key and value, then the other `_LAYER_MODULES`.
_TRANSFORMERS_MODULES = {
    **dict.fromkeys(
        ["bert", "roberta", "xlm-roberta", "camembert"],
        "encoder.layer attention.self.query attention.self.key attention.self.value "
        "attention.output.dense attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm",
    ),
    "mpnet": "encoder.layer attention.attn.q attention.attn.k attention.attn.v "
    "attention.attn.o attention.LayerNorm intermediate.dense output.dense output.LayerNorm",
    "distilbert": "transformer.layer attention.q_lin attention.k_lin attention.v_lin "
    "attention.out_lin sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm",
}


def _map_layer_keys(model_type: str, depth: int) -> Iterator[tuple[str, list[str]]]:
    """Yield each layer key of a `PackedEncoder`, and the transformers keys whose tensors it concatenates."""
    prefix, *paths = _TRANSFORMERS_MODULES[model_type].split()
    for name, group in zip(_LAYER_MODULES, [paths[:3], *([path] for path in paths[3:])], strict=True):
        for index, kind in product(range(depth), ["weight", "bias"]):
            yield f"layers.{index}.{name}.{kind}", [f"{prefix}.{index}.{path}.{kind}" for path in group]


def _get_activation_name(config: Any) -> str | None:
    return getattr(config, "hidden_act", None) or getattr(config, "activation", None)


def convert_tokenizer(source: Any, prompt: str = "", lower_case: bool = False) -> Tokenizer:
    """Convert the transformers tokenizer `source`. The result prepends `prompt`, and lowercases if `lower_case`."""
    encoding = source("a", return_special_tokens_mask=True)
    ids, is_special = encoding["input_ids"], encoding["special_tokens_mask"]
    start, end = is_special.index(0), len(ids) - is_special[::-1].index(0)
    definition = source.backend_tokenizer.to_str()
    if lower_case:
        definition = prepend_normalizer(definition, tokenizers.normalizers.Lowercase())
    return Tokenizer(definition, SpecialIds(ids[:start], ids[end:], source.mask_token_id, source.unk_token_id), prompt)


@torch.no_grad()
def validate_conversion(model: Any, source_tokenizer: Any, encoder: Encoder, tokenizer: Tokenizer) -> None:
    """Raise `ValueError` unless `encoder` and `tokenizer` reproduce the outputs of `model` and `source_tokenizer`."""
    sequences = tokenizer.encode_sequences(PROBE_TEXTS, encoder.max_positions)[0]
    for text, ids, vector in zip(PROBE_TEXTS, sequences, encoder(sequences), strict=True):
        expected_ids = source_tokenizer(text, truncation=True, max_length=encoder.max_positions)["input_ids"]
        expected = model(input_ids=torch.tensor([expected_ids])).last_hidden_state[0].mean(0)
        if not np.array_equal(ids, expected_ids) or (vector - expected).norm() > _PROBE_TOLERANCE * expected.norm():
            raise ValueError("its vectors differ from those of the transformers forward pass")


def convert_encoder(model: Any) -> Encoder:
    """Convert the transformers base `model` to a `PackedEncoder` if possible, or else wrap it in a `PaddedEncoder`."""
    config = model.config
    # RoBERTa and MPNet start their position ids after the padding id.
    padding_id = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    position_offset = 0 if padding_id is None else padding_id + 1
    is_supported = config.model_type in _TRANSFORMERS_MODULES and _get_activation_name(config) == "gelu"
    if not is_supported or getattr(config, "is_decoder", False):
        return PaddedEncoder(model, getattr(config, "max_position_embeddings", 512) - position_offset)
    source = model.state_dict()
    state = {key: source[source_key] for key, source_key in _EMBEDDING_KEYS.items() if source_key in source}
    state["positions"] = state["positions"][position_offset:]
    if "segment" in state:
        state["segment"] = state["segment"][0]
    for key, source_keys in _map_layer_keys(config.model_type, config.num_hidden_layers):
        tensors = [source[source_key] for source_key in source_keys]
        state[key] = torch.cat(tensors) if len(tensors) > 1 else tensors[0]  # `cat` would copy a single tensor
    encoder_config = EncoderConfig(
        vocabulary_size=len(state["words"]),
        max_positions=len(state["positions"]),
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        feed_forward_width=len(state["layers.0.up.bias"]),
        epsilon=model.embeddings.LayerNorm.eps,
        has_segment_embedding="segment" in state,
        has_relative_bias="relative_bias" in state,
    )
    encoder = PackedEncoder(encoder_config)
    encoder.load_state_dict(state)
    return encoder


def convert_to_transformers(encoder: Encoder, pad_token_id: int) -> Any:
    """The inverse of `convert_encoder`. Every packed model type except MPNet is equivalent to a BERT."""
    if isinstance(encoder, PaddedEncoder):
        return encoder.model
    from transformers import AutoConfig, AutoModel

    assert isinstance(encoder, PackedEncoder)
    config, state = encoder.config, encoder.state_dict()
    model_type, position_offset = ("mpnet", 2) if config.has_relative_bias else ("bert", 0)
    state["positions"] = nn.functional.pad(state["positions"], (0, 0, position_offset, 0))
    if model_type == "bert":
        state["segment"] = state.get("segment", torch.zeros(config.width)).expand(2, -1)
    target = {target_key: state[key] for key, target_key in _EMBEDDING_KEYS.items() if key in state}
    for key, target_keys in _map_layer_keys(model_type, config.depth):
        target.update(zip(target_keys, state[key].chunk(len(target_keys)), strict=True))
    target_config = AutoConfig.for_model(
        model_type,
        vocab_size=config.vocabulary_size,
        max_position_embeddings=config.max_positions + position_offset,
        hidden_size=config.width,
        num_hidden_layers=config.depth,
        num_attention_heads=config.heads,
        intermediate_size=config.feed_forward_width,
        layer_norm_eps=config.epsilon,
        pad_token_id=pad_token_id,
    )
    model = AutoModel.from_config(target_config, add_pooling_layer=False)
    model.load_state_dict(target)
    return model


@torch.no_grad()
def convert_cloze_head(model: Any) -> ClozeHead | None:
    """Return the head of the masked language `model`, or None unless it is a dense layer, GELU and layer norm."""
    decoder = model.get_output_embeddings()
    head_modules = {*model.modules()} - {*model.base_model.modules(), decoder}
    linears = [module for module in head_modules if isinstance(module, nn.Linear)]
    norms = [module for module in head_modules if isinstance(module, nn.LayerNorm)]
    if len(linears) != 1 or len(norms) != 1:
        return None
    approximate = "tanh" if _get_activation_name(model.config) in ("gelu_new", "gelu_pytorch_tanh") else "none"
    head = ClozeHead(linears[0].in_features, linears[0].out_features, norms[0].eps, approximate)
    pairs: list[tuple[Any, Any]] = [(head.dense, linears[0]), (head.norm, norms[0])]
    for target, source in pairs:
        target.weight.copy_(source.weight)
        target.bias.copy_(0 if source.bias is None else source.bias)
    probe_ids = torch.arange(5, 9)[None]
    logits = decoder(head(model.base_model(probe_ids).last_hidden_state))  # [1, 4, vocabulary]
    return head if torch.allclose(logits, model(probe_ids).logits, atol=1e-2) else None

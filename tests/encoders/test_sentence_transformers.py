"""The vectors of tiny random models, compared with sentence-transformers."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from fewshot import Classifier
from fewshot.cli import main
from fewshot.encoders.base import Encoder, PromptInsertion
from fewshot.encoders.loading import load_pretrained
from fewshot.encoders.padded import PaddedEncoder
from fewshot.errors import UserError
from tests.runs import train_run
from tests.tiny import get_vocabulary_words, save_encoder

TEXTS = ["card", "My Card is LOST and i need a new one", "where is my order?", "refund " * 30, "help me"]
DECODER_SIZES = {"num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "modernbert": ("<s> $A </s>", {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 8}),
    "gemma3_text": ("<s> $A </s>", DECODER_SIZES | {"use_bidirectional_attention": True, "sliding_window": 16}),
    "gemma2": ("<s> $A", DECODER_SIZES),
    "qwen3": ("$A </s>", DECODER_SIZES),
    "llama": ("$A", DECODER_SIZES),
}


def save_byte_level_model(directory, family, auto_class=transformers.AutoModel):
    """The tokenizer is case-sensitive, and joins a space with the next word."""
    template, options = ARCHITECTURES[family]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet, special_tokens = pre_tokenizers.ByteLevel.alphabet(), ["<pad>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=special_tokens, initial_alphabet=alphabet)
    backend.train_from_iterator([" ".join(get_vocabulary_words())], trainer)
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    token_ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=900, initializer_range=0.1, **sizes, **token_ids, **options
    )
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def save_sentence_model(
    directory, family="bert", pooling="mean", layers=(), include_prompt=True, lower_case=False, **options
):
    base = (save_byte_level_model if family in ARCHITECTURES else save_encoder)(directory / "base", family)
    transformer = modules.Transformer(base, do_lower_case=lower_case)
    stack = [transformer, modules.Pooling(32, pooling, include_prompt=include_prompt), *layers]
    SentenceTransformer(modules=stack, **options).save(str(directory / "sentence"), create_model_card=False)
    if lower_case:  # as older releases saved it: a flag, and a tokenizer that keeps the case
        shutil.copy(Path(base, "tokenizer.json"), directory / "sentence")
    return str(directory / "sentence")


def encode_texts(model, **parameters):
    return Classifier(model, **parameters).transform(TEXTS)


def create_dense_layers():
    torch.manual_seed(0)
    return [modules.Dense(32, 20), modules.Normalize(), modules.LayerNorm(20), modules.Dense(20, 12, use_residual=True)]


PROMPT = {"prompts": {"query": "my order: "}, "default_prompt_name": "query"}
CASES = {
    **{mode: {"pooling": mode} for mode in modules.Pooling.POOLING_MODES},
    "several modes": {"pooling": ("max", "cls", "mean_sqrt_len_tokens")},
    "dense": {"layers": create_dense_layers(), "pooling": "cls"},
    "truncated": {"truncate_dim": 8},
    "prompt": PROMPT,
    "excluded prompt": PROMPT | {"include_prompt": False, "family": "modernbert"},
    "lower case": {"family": "modernbert", "lower_case": True},
    "gemma": PROMPT | {"family": "gemma3_text", "layers": create_dense_layers()},
    "gemma decoder": {"family": "gemma2", "pooling": "weightedmean"},
    "decoder": PROMPT | {"family": "qwen3", "pooling": "lasttoken"},
    "decoder without special tokens": {"family": "llama", "pooling": "lasttoken"},
}


@pytest.mark.parametrize("name", CASES)
def test_vectors_match_sentence_transformers_and_round_trip_through_storage(tmp_path, name):
    model = save_sentence_model(tmp_path, **CASES[name])
    expected = SentenceTransformer(model).encode(TEXTS, normalize_embeddings=True)
    assert main(["download", model, "--out", str(tmp_path / "stored")]) == 0
    classifier = Classifier(tmp_path / "stored", steps=0).fit(TEXTS, list("abcde"))
    np.testing.assert_allclose(classifier.get_state().encoded.vectors, expected, atol=1e-4)
    classifier.fit(TEXTS, list("aabbb"), steps=1).save(tmp_path / "classifier")
    probabilities = Classifier.load(tmp_path / "classifier").predict_proba([*TEXTS, ""])
    np.testing.assert_allclose(probabilities, classifier.predict_proba([*TEXTS, ""]), atol=1e-5, equal_nan=False)


def test_causal_language_model_defaults_to_last_token_pooling(tmp_path):
    model = save_byte_level_model(tmp_path, "llama", transformers.AutoModelForCausalLM)
    np.testing.assert_allclose(
        encode_texts(model), SentenceTransformer(model).encode(TEXTS, normalize_embeddings=True), atol=1e-4
    )


def test_legacy_pooling_flags_are_read(tmp_path):
    model = save_sentence_model(tmp_path)
    flags = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    Path(model, "1_Pooling/config.json").write_text(json.dumps(flags))
    np.testing.assert_allclose(
        encode_texts(model), SentenceTransformer(model).encode(TEXTS, normalize_embeddings=True), atol=1e-4
    )


@pytest.mark.parametrize("prompt", ["query: ", ""])
def test_prompt_parameter_replaces_the_default_prompt(tmp_path, prompt):
    model = save_sentence_model(tmp_path, "qwen3", "lasttoken", **PROMPT)
    expected = SentenceTransformer(model).encode(TEXTS, prompt=prompt, normalize_embeddings=True)
    np.testing.assert_allclose(encode_texts(model, prompt=prompt), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma", "decoder", "lower case"])
def test_selp_trains_and_exports_with_the_pretrained_sentence_head(tmp_path, topics, name):
    run = train_run(tmp_path / "run", topics, save_sentence_model(tmp_path, **CASES[name]), prompt="query: ")
    Classifier(run / "last", steps=0).fit(TEXTS, list("aabbb")).save(tmp_path / "classifier")
    assert main(["export", "--model", str(tmp_path / "classifier"), "--out", str(tmp_path / "onnx")]) == 0
    with pytest.raises(UserError, match="differs from the model's prompt, 'query: '"):
        Classifier.load(run / "last", prompt="passage: ")


def test_unsupported_module_error_names_the_module(tmp_path):
    model = save_sentence_model(tmp_path, layers=[modules.Normalize()])
    path = Path(model, "modules.json")
    path.write_text(json.dumps([*json.loads(path.read_text())[:2], {"type": "custom.Head", "path": ""}]))
    with pytest.raises(UserError, match=r"module custom\.Head is not supported"):
        load_pretrained(model)


def test_mismatch_with_the_transformers_forward_pass_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(PaddedEncoder, "embed_tokens", Encoder.embed_tokens)
    with pytest.raises(UserError, match="differ from those of the transformers forward pass"):
        load_pretrained(save_byte_level_model(tmp_path, "gemma3_text"))


def test_cache_without_pooling_config_is_completed_or_rejected(tmp_path, monkeypatch):
    model, repository = save_sentence_model(tmp_path, pooling="cls"), tmp_path / "hub" / "models--owner--model"
    snapshot = repository / "snapshots" / ("a" * 40)
    shutil.copytree(tmp_path / "base", snapshot)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(UserError, match=r"lacks .*modules\.json"):
        load_pretrained("owner/model")

    def fake_snapshot_download(name, revision, allow_patterns):
        assert revision == snapshot.name
        paths = [str(path.relative_to(model)) for path in Path(model).rglob("*.json")]
        for path in huggingface_hub.utils.filter_repo_objects(paths, allow_patterns=allow_patterns):
            (snapshot / path).parent.mkdir(exist_ok=True)
            shutil.copy(Path(model, path), snapshot / path)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake_snapshot_download)
    np.testing.assert_allclose(encode_texts("owner/model"), encode_texts(model), atol=1e-6)


@pytest.mark.parametrize("family", ["electra", "albert", "qwen3"])
def test_gradient_checkpointing_reduces_saved_activations_in_padded_encoder(tmp_path, family):
    backbone = load_pretrained((save_byte_level_model if family in ARCHITECTURES else save_encoder)(tmp_path, family))
    encoder, sequences = backbone.encoder, backbone.tokenizer.encode_sequences(TEXTS, 64)[0]

    def run_backward(use_checkpointing):
        encoder.gradient_checkpointing, sizes = use_checkpointing, []
        encoder.zero_grad()

        def record_size(tensor):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            vectors = encoder(sequences, prompt_insertion=PromptInsertion(2, lambda names: names[:, None]))
        vectors.sin().sum().backward()
        return sum(sizes), [parameter.grad for parameter in encoder.parameters()]

    (baseline_size, expected), (checkpointed_size, gradients) = run_backward(False), run_backward(True)
    torch.testing.assert_close(gradients, expected)
    assert checkpointed_size < baseline_size / 2


@pytest.mark.parametrize(
    "name",
    [
        "bert",
        "distilbert",
        "roberta",
        "mpnet",
        "electra",
        "dense",
        "several modes",
        "gemma",
        "decoder",
        "excluded prompt",
    ],
)
def test_exported_encoder_loads_in_sentence_transformers_with_the_trained_vectors(tmp_path, topics, name):
    encoder = save_sentence_model(tmp_path, **CASES.get(name, {"family": name}))
    run, out = train_run(tmp_path / "run", topics, encoder), str(tmp_path / "export")
    assert main(["export", "--model", str(run / "last"), "--out", out, "--format", "sentence-transformers"]) == 0
    expected = Classifier(run / "last").transform(TEXTS)
    assert not np.allclose(Classifier(encoder).transform(TEXTS), expected, atol=1e-4)
    np.testing.assert_allclose(SentenceTransformer(out).encode(TEXTS), expected, atol=1e-4)
    np.testing.assert_allclose(Classifier(out).transform(TEXTS), expected, atol=1e-4)
    assert huggingface_hub.ModelCard.load(Path(out, "README.md")).data.library_name == "sentence-transformers"
    assert not [path for path in Path(out).rglob("*.*") if str(tmp_path).encode() in path.read_bytes()]

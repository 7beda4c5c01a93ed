"""Loading of pretrained encoders and their tokenizers."""

import pickle
import shutil

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from fewshot.cli import main
from fewshot.encoders.loading import load_pretrained
from fewshot.encoders.tokenizer import SpecialIds, Tokenizer
from fewshot.errors import UserError


@pytest.fixture(scope="module")
def tokenizer_pair(minilm):
    return load_pretrained(minilm).tokenizer, transformers.AutoTokenizer.from_pretrained(minilm)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text(st.characters(exclude_categories=["Cs"]), max_size=60), st.integers(1, 40), st.integers(4, 64))
def test_token_ids_match_transformers(tokenizer_pair, text, repeat_count, max_length):
    tokenizer, reference = tokenizer_pair
    text *= repeat_count
    sequences, truncated_count = tokenizer.encode_sequences([text], max_length)
    assert sequences[0].tolist() == reference(text, truncation=True, max_length=max_length)["input_ids"]
    assert truncated_count == (len(reference(text)["input_ids"]) > max_length)


def test_words_after_long_whitespace_are_encoded(tokenizer_pair):
    tokenizer, _ = tokenizer_pair
    assert tokenizer.encode_tokens([" " * 5000 + "card lost"], 8) == tokenizer.encode_tokens(["card lost"], 8)


def test_special_token_literals_are_encoded_as_text_before_and_after_pickling(tokenizer_pair):
    tokenizer, reference = tokenizer_pair
    for instance in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        ids = instance.encode_tokens(["a [MASK] b [SEP] [CLS]"], 32)[0][0]
        assert not set(ids) & set(reference.all_special_ids)
        assert "mask" in reference.convert_ids_to_tokens(ids)


def test_unigram_tokenizer_does_not_emit_the_mask_token():
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([("<unk>", 0), ("<mask>", 0), ("a", -1)], 0))
    backend.add_special_tokens(["<unk>", "<mask>"])
    assert Tokenizer(backend.to_str(), SpecialIds([], [], 1, 0)).encode_tokens(["a<mask>a"], 8)[0] == [[2, 2]]


def test_encoder_without_language_model_head_is_rejected_for_cloze(minilm):
    with pytest.raises(UserError, match=r"all-MiniLM-L6-v2.*has none"):
        load_pretrained(minilm, cloze=True)


def test_unknown_encoder_is_rejected():
    with pytest.raises(UserError, match="Cannot find the encoder 'no/such-encoder'"):
        load_pretrained("no/such-encoder")


def test_missing_weights_are_rejected(tiny_bert, tmp_path):
    directory = shutil.copytree(tiny_bert, tmp_path / "copy")
    state = load_file(directory / "model.safetensors")
    partial_state = {name: tensor.clone() for name, tensor in state.items() if "layer.1.output" not in name}
    save_file(partial_state, tmp_path / "partial")
    (tmp_path / "partial").replace(directory / "model.safetensors")
    with pytest.raises(UserError, match="lacks the weights"):
        load_pretrained(str(directory))


def test_encoder_stored_on_s3_loads_offline(minilm, bucket):
    assert main(["download", minilm, "--out", f"{bucket}/encoder"]) == 0
    stored, original = load_pretrained(f"{bucket}/encoder"), load_pretrained(minilm)
    assert stored.origin.revision == original.origin.revision is not None
    torch.testing.assert_close(stored.encoder.state_dict(), original.encoder.state_dict())

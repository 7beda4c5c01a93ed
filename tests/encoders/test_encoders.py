"""The encoders, compared with transformers on padded batches."""

import copy

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from fewshot.config.loading import resolve_config
from fewshot.encoders import linear
from fewshot.encoders.attention import BucketedAttention, compute_bucket_widths
from fewshot.encoders.base import PromptInsertion
from fewshot.encoders.loading import load_pretrained
from fewshot.encoders.packed import PackedEncoder, apply_dropout, compute_relative_buckets
from fewshot.encoders.packing import Packing
from fewshot.encoders.state_dict_adapter import convert_encoder
from fewshot.methods.registry import build_method
from fewshot.model import move_to_device
from tests.tiny import PACKED_FAMILIES, PADDED_FAMILIES, save_encoder

TEXTS = ["card", "my card is lost and i need a new one", "where is my order", "refund " * 60, "help me", "ok then"]


@pytest.fixture(scope="module", params=[*PACKED_FAMILIES, *PADDED_FAMILIES, "minilm"])
def encoder_path(request, tmp_path_factory, minilm):
    return minilm if request.param == "minilm" else save_encoder(tmp_path_factory.mktemp("encoder"), request.param)


def load_reference(encoder_path):
    model = transformers.AutoModel.from_pretrained(encoder_path).eval()
    return model, transformers.AutoTokenizer.from_pretrained(encoder_path)(TEXTS, padding=True, return_tensors="pt")


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_outputs_and_gradients_match_transformers(encoder_path, pooling):
    model, batch = load_reference(encoder_path)
    states, mask = model(batch["input_ids"], batch["attention_mask"]).last_hidden_state, batch["attention_mask"]
    expected = states[:, 0] if pooling == "first" else (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    backbone = load_pretrained(encoder_path)
    encoder = backbone.encoder.eval()
    assert isinstance(encoder, PackedEncoder) == (model.config.model_type in PACKED_FAMILIES)
    sequences = backbone.tokenizer.encode_sequences(TEXTS, 128)[0]
    pooling_indices = np.zeros(len(TEXTS), int) if pooling == "first" else None
    actual = encoder(sequences, pooling_indices)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(encoder(sequences, pooling_indices), expected, atol=2e-5, rtol=1e-4)

    direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    (expected * direction).sum().backward()
    (actual * direction).sum().backward()
    for parameter in model.parameters():  # replace each weight by its gradient, so that conversion maps the names
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    expected_gradients = dict(convert_encoder(model).named_parameters())
    for name, parameter in encoder.named_parameters():
        torch.testing.assert_close(parameter.grad, expected_gradients[name].data, atol=2e-4, rtol=1e-3, msg=name)


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_prompt_is_inserted_after_the_first_token_before_the_last_layer(encoder_path, pooling):
    model, _ = load_reference(encoder_path)
    backbone = load_pretrained(encoder_path)
    sequences = backbone.tokenizer.encode_sequences(TEXTS, 128)[0]
    prompts = torch.randn(2, 3, backbone.encoder.width, generator=torch.Generator().manual_seed(0))
    pooling_indices = np.zeros(len(TEXTS), int) if pooling == "first" else None
    with torch.no_grad():
        actual = backbone.encoder.eval()(
            sequences, pooling_indices, prompt_insertion=PromptInsertion(2, lambda _: prompts)
        )
        torch.testing.assert_close(actual[:-2], backbone.encoder(sequences, pooling_indices)[:-2], atol=2e-5, rtol=1e-4)
        for ids, prompt, vector in zip(sequences[-2:], prompts, actual[-2:], strict=True):
            hidden = model(torch.tensor(ids)[None], output_hidden_states=True).hidden_states[-2][0]
            states = run_last_layer(model, torch.cat([hidden[:1], prompt, hidden[1:]])[None])[0]
            expected = states[0] if pooling == "first" else torch.cat([states[:1], states[4:]]).mean(0)
            torch.testing.assert_close(vector, expected, atol=2e-5, rtol=1e-4)


def run_last_layer(model, states):
    family, options = model.config.model_type, {}
    if family == "albert":
        layer = model.encoder.albert_layer_groups[0].albert_layers[0]
    else:
        layer = (model.transformer if family == "distilbert" else model.encoder).layer[-1]
    if family == "mpnet":
        options = {"position_bias": model.encoder.compute_position_bias(states)}
    if family == "deberta-v2":
        options = {"attention_mask": torch.ones(1, 1, states.shape[1], states.shape[1])}
    output = layer(states, **options)
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.parametrize("family", [*PACKED_FAMILIES, *PADDED_FAMILIES])
def test_cloze_head_reproduces_the_language_model_logits(tmp_path, family):
    encoder_path = save_encoder(tmp_path, family)
    model = transformers.AutoModelForMaskedLM.from_pretrained(encoder_path).eval()
    backbone = load_pretrained(encoder_path, cloze=True)
    ids = backbone.tokenizer.encode_sequences(["where is my order"], 16)[0]
    vector = backbone.cloze(backbone.encoder.eval()(ids, np.array([2])))
    expected = model(torch.tensor(ids[0])[None]).logits[:, 2]
    torch.testing.assert_close(model.get_output_embeddings()(vector), expected, atol=2e-5, rtol=1e-4)


def test_linear_layers_receive_no_padding(tiny_bert):
    backbone = load_pretrained(tiny_bert)
    sequences, token_counts = backbone.tokenizer.encode_sequences(TEXTS, 128)[0], []
    backbone.encoder.layers[0].up.register_forward_pre_hook(lambda _, inputs: token_counts.append(len(inputs[0])))
    backbone.encoder(sequences)
    assert token_counts == [sum(map(len, sequences))]


def test_bf16_approximates_fp32(minilm):
    backbone = load_pretrained(minilm)
    sequences = backbone.tokenizer.encode_sequences(TEXTS, 128)[0]
    fp32_vectors = backbone.encoder.eval()(sequences)
    backbone.encoder.bf16 = True
    vectors = backbone.encoder(sequences)
    assert not torch.equal(vectors, fp32_vectors)
    assert torch.cosine_similarity(vectors, fp32_vectors).min() > 0.999


def test_relative_buckets_match_mpnet_at_every_distance():
    from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

    offsets = torch.arange(512) - torch.arange(512)[:, None]
    assert (compute_relative_buckets(512) == MPNetEncoder.relative_position_bucket(offsets).numpy()).all()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 200), min_size=2, max_size=40))
def test_buckets_contain_every_token_once(lengths):
    lengths = np.array(lengths)
    attention = BucketedAttention(Packing(lengths, torch.device("cpu")), head_count=1, dropout=0, bias=None)
    assert sum(count for count, _, _ in attention.buckets) == len(lengths)
    assert compute_bucket_widths(lengths, 0).tolist() == sorted(set(lengths.tolist()))
    if attention.token_indices is not None:
        assert attention.token_indices[attention.slot_indices].tolist() == list(range(lengths.sum()))


@pytest.mark.skipif(not linear.HAS_ONEDNN, reason="needs AVX2")
def test_int8_approximates_fp32_is_batch_independent_and_tracks_weight_updates(minilm):
    method = build_method(resolve_config({}).model, load_pretrained(minilm)).eval()
    sequences = method.tokenize(TEXTS)[0]
    fp32_vectors = method.encode_sequences(sequences)
    vectors = move_to_device(method, torch.device("cpu"), "int8").encode_sequences(sequences)
    assert not torch.equal(vectors, fp32_vectors)
    assert torch.cosine_similarity(vectors, fp32_vectors).min() > 0.97
    assert torch.cosine_similarity(method.encode_sequences(sequences[:1]), vectors[:1]) > 0.995

    optimizer = torch.optim.AdamW(method.parameters(), 1e-3, fused=True)
    method.embed(sequences)[0][:, 0].sum().backward()
    optimizer.step()
    updated = method.encode_sequences(sequences)
    expected = move_to_device(method, torch.device("cpu")).encode_sequences(sequences)
    assert torch.cosine_similarity(updated, expected).min() > 0.97


@pytest.mark.skipif(not linear.HAS_ONEDNN, reason="needs AVX2")
@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize("token_count, input_width, output_width", [(3, 16, 40), (100, 16, 40), (100, 40, 16)])
def test_every_kernel_matches_torch_linear(monkeypatch, capability, token_count, input_width, output_width):
    monkeypatch.setattr(linear, "_CPU_CAPABILITY", capability)
    torch.manual_seed(0)
    reference_layer, fast_layer = torch.nn.Linear(input_width, output_width), linear.Linear(input_width, output_width)
    fast_layer.load_state_dict(reference_layer.state_dict())
    inputs, results = torch.randn(token_count, input_width, requires_grad=True), []
    for layer in (reference_layer, fast_layer):
        with torch.no_grad():
            initial_outputs = layer(inputs)
        inputs.grad = None
        layer(inputs).sin().sum().backward()
        torch.optim.SGD(layer.parameters(), 0.1, fused=True).step()
        with torch.no_grad():
            results.append((initial_outputs, inputs.grad, layer(inputs), copy.deepcopy(layer)(inputs)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_matches_its_rate_preserves_the_mean_and_is_seeded(rate):
    ones = torch.ones(999, 333)
    torch.manual_seed(0)
    first, second = apply_dropout(ones, rate), apply_dropout(ones, rate)
    assert (first == 0).float().mean() == pytest.approx(rate, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(rate**2, abs=0.005)
    torch.manual_seed(0)
    assert torch.equal(apply_dropout(ones, rate), first)

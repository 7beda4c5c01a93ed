"""Writes a classifier as one ONNX model and one tokenizer, and validates them against the original."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers
import torch
from tokenizers.normalizers import Prepend
from tokenizers.processors import TemplateProcessing

from fewshot.classifier.estimator import Classifier
from fewshot.classifier.onnx_graph import PaddedClassifier
from fewshot.classifier.prediction import predict_batch
from fewshot.encoders.tokenizer import prepend_normalizer
from fewshot.errors import UserError
from fewshot.methods.base import Method
from fewshot.storage import Location
from fewshot.storage.artifacts import ArtifactFormat, write_artifact

_BUNDLE = ArtifactFormat("bundle", 1)
_MAX_FILE_BYTES = 2**31  # protobuf's limit
_MAX_PROBE_TEXTS = 60
_MAX_PROBE_CHARACTERS = 1500  # a few windows
_TOLERANCE = 2e-3


def export_onnx(classifier: Classifier, out: Location) -> tuple[int, float]:
    """Write `classifier` to `out` if onnxruntime reproduces it. Return the texts compared and the largest error."""
    state = classifier.get_state()
    method = state.model.method
    if sum(weight.nbytes for weight in method.parameters()) >= _MAX_FILE_BYTES:
        raise UserError(f"{method.backbone.origin.name} is larger than an ONNX file's 2 GB. Fit a smaller encoder.")
    with write_artifact(out, _BUNDLE) as writer:
        definition = _build_tokenizer(method).to_str()
        writer.write_bytes("tokenizer.json", definition.encode())
        with writer.open_for_writing("model.onnx") as path:
            _write_graph(classifier, path)
            text_count, max_difference = _validate_export(classifier, path, tokenizers.Tokenizer.from_str(definition))
        writer.manifest.update(
            classes=state.examples.classes, check={"texts": text_count, "difference": max_difference}
        )
    return text_count, max_difference


def _build_tokenizer(method: Method) -> tokenizers.Tokenizer:
    """Return a tokenizer that is equivalent to `method.tokenize`, and pads."""
    source, prompt = method.backbone.tokenizer, method.backbone.tokenizer.prompt
    definition = json.loads(prepend_normalizer(source.definition, Prepend(prompt)) if prompt else source.definition)
    # Or "[SEP]" in a text would become the special token. The setting that prevents it is not stored.
    definition["added_tokens"] = [token for token in definition["added_tokens"] if not token["special"]]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    before, after = method.template_ids
    vocabulary_size, affixes = len(method.encoder.word_embeddings), []
    for name, ids in {"start": source.special_ids.prefix + before, "end": after + source.special_ids.suffix}.items():
        ids = [token_id if token_id >= 0 else vocabulary_size - 1 - token_id for token_id in ids]
        affixes.append({"id": name, "ids": ids, "tokens": [name] * len(ids)})
    tokenizer.post_processor = TemplateProcessing(single="start $A end", special_tokens=affixes)
    tokenizer.enable_truncation(method.max_tokens)
    tokenizer.enable_padding()
    return tokenizer


def _write_graph(classifier: Classifier, path: Path) -> None:
    state = classifier.get_state()
    method = state.model.method
    ids = torch.ones(3, min(2 * method.config.max_length, method.max_tokens), dtype=torch.int64)
    axes = {0: "texts", 1: "tokens"}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            program = torch.onnx.export(
                PaddedClassifier(state, classifier.threshold()),
                (ids, ids.clone()),
                input_names=["input_ids", "attention_mask"],
                output_names=["probabilities", "in_scope"],
                dynamic_shapes=(axes, axes),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            reason = str(error.__cause__ or error).strip().partition("\n")[0][:160]
            raise _build_export_error(method, f"PyTorch cannot trace it: {reason}") from None
    assert program is not None
    program.model.metadata_props["classes"] = json.dumps(state.examples.classes)
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, which contain local paths
    program.save(path, external_data=False)


def _validate_export(classifier: Classifier, path: Path, tokenizer: tokenizers.Tokenizer) -> tuple[int, float]:
    state, threshold = classifier.get_state(), classifier.threshold()
    method = state.model.method
    texts = [text[:_MAX_PROBE_CHARACTERS] for text in (*state.examples.texts, *state.examples.names.values()) if text]
    texts = texts[:: 1 + len(texts) // _MAX_PROBE_TEXTS]
    long_text = "a word " * method.config.max_length + ". ".join(texts)[:1000]
    edge_cases = ["[SEP] a [MASK] b <mask> c </s>", "Ünï 42\n漢字", "ไทย ไทย", long_text]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    max_difference = 0.0
    for batch in (texts, edge_cases, texts[:1]):
        encodings = tokenizer.encode_batch(batch)
        ids, masks = zip(*((encoding.ids, encoding.attention_mask) for encoding in encodings), strict=True)
        probabilities, in_scope = session.run(None, {"input_ids": list(ids), "attention_mask": list(masks)})
        strict, lenient = (predict_batch(state, batch, threshold + margin) for margin in (_TOLERANCE, -_TOLERANCE))
        error = float(np.abs(probabilities - strict.probabilities).max())
        if not error <= _TOLERANCE:
            raise _build_export_error(method, f"its confidences would differ from the original's by {error:.3f}")
        if (in_scope < strict.in_scope).any() or (in_scope > lenient.in_scope).any():
            raise _build_export_error(method, "its in_scope would differ from the original's")
        max_difference = max(max_difference, error)
    return len(texts) + len(edge_cases), max_difference


def _build_export_error(method: Method, reason: str) -> UserError:
    return UserError(
        f"Cannot export a classifier on {method.backbone.origin.name} ({reason}). "
        "Fit it on a BERT, DistilBERT, RoBERTa or MPNet encoder."
    )

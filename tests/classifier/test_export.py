import json
import re
import string
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import tokenizers
import transformers

from fewshot import Classifier
from fewshot.classifier.onnx_graph import PaddedClassifier
from tests.classifier.tasks import save_model
from tests.tiny import get_vocabulary_words, save_encoder

DOCS = Path(__file__).parents[2] / "docs" / "serving.md"
TEXTS = ["where is my order", "[MASK] and [SEP]", "late " * 300, "?"]


@pytest.mark.parametrize(
    ("family", "method", "overrides"),
    [
        ("mpnet", "selp", {}),
        ("bert", "pgca", {}),
        ("distilbert", "pgca", {"template": "about [MASK] : {text}", "without": "gcn"}),
        ("electra", "proto", {"pooling": "first", "distance": "euclidean"}),
    ],
)
def test_documented_script_runs_an_export_without_torch(run_command, task, tmp_path, family, method, overrides):
    model = save_model(tmp_path / "model", save_encoder(tmp_path / "encoder", family), method, **overrides)
    classifier = Classifier(model, steps=0, in_scope_rate=0.5).fit(*task[0])
    classifier.save(tmp_path / "tickets")
    status, _, log = run_command("export", "--model", tmp_path / "tickets", "--out", tmp_path / "tickets-onnx")
    assert status == 0, log

    texts = TEXTS + task[1][0]
    (documented_code,) = [
        block for block in re.findall("```python\n(.*?)```", DOCS.read_text(), re.S) if "onnxruntime" in block
    ]
    block_imports = "import sys; sys.modules.update(torch=None, fewshot=None, transformers=None)\n"
    script = f"{block_imports}{documented_code}\nprint(json.dumps(classify({texts!r})))"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    expected = [
        [row.label, pytest.approx(row.confidence, abs=1e-3), row.in_scope] for row in classifier.classify(texts)
    ]
    assert json.loads(result.stdout.splitlines()[-1]) == expected
    assert str(Path(sys.prefix)).encode() not in (tmp_path / "tickets-onnx" / "model.onnx").read_bytes()


def test_mismatching_export_is_refused_and_writes_nothing(run_command, saved_path, tmp_path, monkeypatch):
    encode = PaddedClassifier._encode_padded
    monkeypatch.setattr(PaddedClassifier, "_encode_padded", lambda self, ids, mask: encode(self, ids.flip(0), mask))
    status, _, log = run_command("export", "--model", saved_path, "--out", tmp_path / "onnx")
    assert status == 2 and "would differ from the original's" in log
    assert not (tmp_path / "onnx").exists()


def test_export_drops_literal_special_tokens_of_a_unigram_vocabulary_and_flags_empty_texts(run_command, task, tmp_path):
    encoder = save_encoder(tmp_path / "encoder")
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces = [*special_tokens, "▁", *string.ascii_lowercase, *(f"▁{word}" for word in get_vocabulary_words()[:500])]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 3))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.post_processor = tokenizers.processors.BertProcessing(("</s>", 2), ("<s>", 0))
    backend.add_special_tokens(special_tokens)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>").save_pretrained(encoder)
    classifier = Classifier(encoder, steps=0, in_scope_rate=1).fit(*task[0])
    classifier.save(tmp_path / "saved")
    assert run_command("export", "--model", tmp_path / "saved", "--out", tmp_path / "onnx")[0] == 0

    texts = ["my <mask> card </s>", ""]
    encodings = tokenizers.Tokenizer.from_file(str(tmp_path / "onnx" / "tokenizer.json")).encode_batch(texts)
    inputs = {
        "input_ids": [encoding.ids for encoding in encodings],
        "attention_mask": [encoding.attention_mask for encoding in encodings],
    }
    probabilities, in_scope = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx").run(None, inputs)
    assert 4 in encodings[0].ids and in_scope.tolist() == [True, False]
    assert probabilities[0] == pytest.approx(classifier.predict_proba(texts)[0], abs=1e-4)

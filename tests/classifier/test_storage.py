import json
import shutil

import numpy as np
import pytest

from fewshot import Classifier
from fewshot.classifier import serialization
from fewshot.errors import UserError
from tests.classifier.tasks import save_model
from tests.tiny import save_encoder

TEXTS = ["where is my order", "refund"]


def test_classifier_on_s3_loads_without_its_encoder_and_keeps_its_in_scope_rate(tmp_path, task, bucket):
    encoder = save_encoder(tmp_path / "encoder", "electra")
    classifier = Classifier(encoder, steps=2, in_scope_rate=0.5).fit(*task[0])
    classifier.save(f"{bucket}/tickets")
    shutil.rmtree(encoder)
    loaded = Classifier.load(f"{bucket}/tickets")
    assert loaded.classify(task[1][0], nearest=1) == classifier.classify(task[1][0], nearest=1)
    assert Classifier.load(f"{bucket}/tickets", in_scope_rate=0.99).threshold() < loaded.threshold()


def test_saved_directory_has_no_pickle_and_no_device(saved_path):
    assert {path.suffix for path in saved_path.iterdir()} == {".json", ".safetensors"}
    assert not any(word in (saved_path / "manifest.json").read_text() for word in ('"cpu"', "cuda", "device"))


@pytest.mark.parametrize("damage", ["missing", "truncated"])
@pytest.mark.parametrize("kind", ["classifier", "model"])
def test_incomplete_directory_is_refused(saved_path, tiny_bert, tmp_path, kind, damage):
    source = saved_path if kind == "classifier" else save_model(tmp_path / "model", tiny_bert, "selp")
    for file in source.iterdir():
        copied_file = shutil.copytree(source, tmp_path / f"copy-{file.name}") / file.name
        copied_file.unlink() if damage == "missing" else copied_file.write_bytes(file.read_bytes()[:100])
        with pytest.raises(UserError, match=f"{file.name}.* again"):
            Classifier.load(copied_file.parent)


def test_newer_format_version_is_refused(saved_path):
    manifest = json.loads((saved_path / "manifest.json").read_text())
    (saved_path / "manifest.json").write_text(json.dumps(manifest | {"version": 99}))
    with pytest.raises(UserError, match=r"version 99.*Upgrade"):
        Classifier.load(saved_path)


def test_interrupted_save_keeps_the_previous_classifier(fitted_classifier, saved_path, monkeypatch):
    expected = fitted_classifier.predict_proba(TEXTS)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(serialization, "write_tensors", raise_interrupt)
        fitted_classifier.add_class("new").save(saved_path)
    assert np.array_equal(Classifier.load(saved_path).predict_proba(TEXTS), expected)
    fitted_classifier.save(saved_path)
    assert "new" in Classifier.load(saved_path).classes_

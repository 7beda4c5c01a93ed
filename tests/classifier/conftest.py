import copy

import pytest

from fewshot import Classifier
from fewshot.cli import main
from tests.classifier.tasks import read_labelled_rows, split_by_shots
from tests.tiny import write_topics


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    """Six easy classes: five examples of each to fit on, and seven to test on."""
    return split_by_shots(
        *read_labelled_rows(write_topics(tmp_path_factory.mktemp("task") / "rows.jsonl", classes=6)), 5
    )


@pytest.fixture(scope="session")
def _loaded_classifiers(tiny_bert, minilm):
    return Classifier.load(tiny_bert, steps=0), Classifier.load(minilm, steps=0)


@pytest.fixture
def tiny_classifier(_loaded_classifiers):
    """An unfitted classifier on the tiny encoder, with `steps=0`."""
    return copy.copy(_loaded_classifiers[0])


@pytest.fixture
def minilm_classifier(_loaded_classifiers):
    """An unfitted classifier on MiniLM, with `steps=0`."""
    return copy.copy(_loaded_classifiers[1])


@pytest.fixture
def fitted_classifier(tiny_classifier, task):
    return tiny_classifier.fit(*task[0])


@pytest.fixture
def saved_path(fitted_classifier, tmp_path):
    fitted_classifier.save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.fixture
def run_command(capsys):
    """Runs a command in this process, and returns its exit status, output and log."""

    def run_main(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run_main

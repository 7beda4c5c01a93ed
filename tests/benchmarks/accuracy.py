"""Prints the classifier's table: python -m tests.benchmarks.accuracy DIRECTORY [FIT...] [--on valid]."""

import argparse
import time
from pathlib import Path
from types import SimpleNamespace

from sklearn.linear_model import LogisticRegression

from fewshot import Classifier
from fewshot.classifier.windows import encode_texts
from fewshot.data.texts import deduplicate_texts
from fewshot.evaluation.classification import evaluate_classifier
from tests.benchmarks.rows import read_rows

FITS = {"frozen": {"steps": 0}, "fast": {}, "accurate": {"recipe": "accurate"}}
FITS |= {"frozen+pool": FITS["frozen"], "fast+pool": FITS["fast"]}


def read_pool(directory):
    """The set's other training texts: those of its full copy that are in no valid or test file."""
    known = [text for part in ("valid", "test") for text in read_rows(directory / f"{part}.jsonl.gz")[0]]
    return deduplicate_texts(read_rows(directory.parents[1] / "episodic" / directory.name / "full.jsonl.gz")[0], known)


def score_linear_baseline(state, texts, labels):
    """The baseline: scikit-learn's logistic regression on the same vectors, each name as one more example."""
    vectors, targets = state.encoded.append_names()
    head = LogisticRegression(alpha=1 / 30, max_iter=1000).fit(vectors, targets)
    class_ids = {label: index for index, label in enumerate(state.examples.classes)}
    return head.score(encode_texts(state.model.method, texts).vectors, [class_ids[label] for label in labels])


def measure_fit(directory, fit, part):
    unlabelled = read_pool(directory) if fit.endswith("+pool") else None
    start_time = time.perf_counter()
    classifier = Classifier(**FITS[fit]).fit(*read_rows(directory / "train_5.jsonl.gz"), unlabelled=unlabelled)
    seconds, (texts, labels) = time.perf_counter() - start_time, read_rows(directory / f"{part}.jsonl.gz")
    result = evaluate_classifier(
        classifier, (SimpleNamespace(text=text, label=label) for text, label in zip(texts, labels, strict=True))
    )
    notes = (
        [f"linear head {score_linear_baseline(classifier.get_state(), texts, labels):.1%}"] if fit == "frozen" else []
    )
    if unlabelled:
        notes.append(f"uses {classifier.report_.unlabelled:,} of {len(unlabelled):,} texts")
    if (out_of_scope_file := directory / f"out_of_scope_{part}.jsonl.gz").exists():
        notes.append(
            f"flags {1 - classifier.in_scope(read_rows(out_of_scope_file)[0]).mean():.1%} of out-of-scope texts"
        )
    cells = [directory.name, fit, f"{result['accuracy']:.1%}", f"{classifier.report_.accuracy:.1%}"]
    cells += [f"{result['ece']:.3f}", f"{result['in_scope']:.1%}", f"{seconds:.0f} s", "; ".join(notes)]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="contains a directory for each set, with train_5, valid and test.jsonl.gz"
    )
    parser.add_argument("fits", nargs="*", default=list(FITS), help=f"of {', '.join(FITS)}; all by default")
    parser.add_argument("--sets", nargs="+", default=["banking77", "clinc150", "hwu64"])
    parser.add_argument("--on", choices=("valid", "test"), default="test")
    options = parser.parse_args()
    print("| Set | Fit | Accuracy | Its own estimate | Calibration error | In scope | Time | Notes |")
    print("| --- | --- |" + " ---: |" * 5 + " --- |")
    for fit in options.fits:
        for name in options.sets:
            measure_fit(options.data / name, fit, options.on)


if __name__ == "__main__":
    main()
